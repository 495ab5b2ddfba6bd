// Package verifier is the gate's second door: a program for containerd's bindir
// image verifier, which sees the pulls that do not come from kubelet too.
package verifier

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/storage/control"
)

const (
	// Timeout is half of what containerd allows by default, before it blocks the pull.
	Timeout = 5 * time.Second

	maxDescriptorSize = 1 << 20
)

// Request is a pull that containerd is about to begin.
type Request struct {
	Image string             `json:"image"`
	Root  ocispec.Descriptor `json:"root"`
}

// Reply is the gate's verdict.
type Reply struct {
	// Refusal is empty if the pull may go ahead.
	Refusal string `json:"refusal"`
}

// Method is the gate's call for the verifier.
const Method control.Method[Request, Reply] = "Verify"

// Run returns whether the pull may go ahead, and why. Only the gate's refusal stops one.
func Run(ctx context.Context, gateSocket string, args []string, stdin io.Reader) (allow bool, reason string) {
	type outcome struct {
		reply Reply
		err   error
	}
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	// Reading stdin cannot be cancelled.
	done := make(chan outcome, 1)
	go func() {
		defer func() {
			if fault := recover(); fault != nil {
				done <- outcome{err: fmt.Errorf("panic: %v", fault)}
			}
		}()
		reply, err := ask(ctx, gateSocket, args, stdin)
		done <- outcome{reply, err}
	}()
	var got outcome
	select {
	case got = <-done:
	case <-ctx.Done():
		got.err = ctx.Err()
	}
	switch {
	case got.err != nil:
		return true, "gpuguard: allowed without a check: " + got.err.Error()
	case got.reply.Refusal != "":
		return false, "gpuguard: " + got.reply.Refusal
	}
	return true, "gpuguard: allowed"
}

func ask(ctx context.Context, gateSocket string, args []string, stdin io.Reader) (Reply, error) {
	var request Request
	flags := flag.NewFlagSet("verifier", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&request.Image, "name", "", "")
	flags.String("digest", "", "")
	mediaType := flags.String("stdin-media-type", "", "")
	if err := flags.Parse(args); err != nil {
		return Reply{}, err
	}
	if *mediaType != ocispec.MediaTypeDescriptor {
		return Reply{}, fmt.Errorf("containerd runs this program with -stdin-media-type %s, not %q", ocispec.MediaTypeDescriptor, *mediaType)
	}
	if err := json.NewDecoder(io.LimitReader(stdin, maxDescriptorSize)).Decode(&request.Root); err != nil {
		return Reply{}, fmt.Errorf("read the descriptor: %w", err)
	}
	return Method.Call(ctx, gateSocket, request)
}
