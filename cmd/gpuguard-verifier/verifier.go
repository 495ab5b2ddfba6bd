package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/gpuguard/gpuguard/storage/api"
)

const (
	// timeout is half of what containerd allows by default, before it blocks the pull.
	timeout = 5 * time.Second

	maxDescriptorSize = 1 << 20
)

// run returns whether the pull may go ahead, and why. Only the gate's refusal stops one.
func run(ctx context.Context, gateSocket string, args []string, stdin io.Reader) (allow bool, reason string) {
	type outcome struct {
		reply api.VerifyResponse
		err   error
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// Reading stdin cannot be cancelled.
	done := make(chan outcome, 1)
	go func() {
		defer func() {
			if fault := recover(); fault != nil {
				done <- outcome{err: fmt.Errorf("panic: %v", fault)}
			}
		}()
		reply, err := queryGate(ctx, gateSocket, args, stdin)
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

func queryGate(ctx context.Context, gateSocket string, args []string, stdin io.Reader) (api.VerifyResponse, error) {
	var request api.VerifyRequest
	flags := flag.NewFlagSet("verifier", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&request.Image, "name", "", "")
	flags.String("digest", "", "")
	mediaType := flags.String("stdin-media-type", "", "")
	if err := flags.Parse(args); err != nil {
		return api.VerifyResponse{}, err
	}
	if *mediaType != ocispec.MediaTypeDescriptor {
		return api.VerifyResponse{}, fmt.Errorf("containerd runs this program with -stdin-media-type %s, not %q", ocispec.MediaTypeDescriptor, *mediaType)
	}
	if err := json.NewDecoder(io.LimitReader(stdin, maxDescriptorSize)).Decode(&request.Root); err != nil {
		return api.VerifyResponse{}, fmt.Errorf("read the descriptor: %w", err)
	}
	return api.VerifyMethod.Call(ctx, gateSocket, request)
}
