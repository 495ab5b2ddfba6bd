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
	// timeout is half of containerd's default timeout for a verifier. containerd blocks the
	// pull if its own timeout expires.
	timeout = 5 * time.Second

	maxDescriptorSize = 1 << 20
)

// run returns whether the pull is allowed, and why. Only a refusal from the gate blocks a pull:
// after an error, a panic or a timeout in the verifier, the pull is allowed.
func run(ctx context.Context, gateSocket string, args []string, stdin io.Reader) (allow bool, reason string) {
	type queryResult struct {
		reply api.VerifyResponse
		err   error
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	// The query runs in a goroutine because a read from stdin cannot be cancelled.
	done := make(chan queryResult, 1)
	go func() {
		defer func() {
			if recovered := recover(); recovered != nil {
				done <- queryResult{err: fmt.Errorf("panic: %v", recovered)}
			}
		}()
		reply, err := queryGate(ctx, gateSocket, args, stdin)
		done <- queryResult{reply: reply, err: err}
	}()

	var result queryResult
	select {
	case result = <-done:
	case <-ctx.Done():
		result.err = ctx.Err()
	}
	switch {
	case result.err != nil:
		return true, "gpuguard: allowed without a check: " + result.err.Error()
	case result.reply.Refusal != "":
		return false, "gpuguard: " + result.reply.Refusal
	}
	return true, "gpuguard: allowed"
}

// queryGate parses the flags and the image descriptor that containerd passes to a verifier,
// and sends the image's name and descriptor to the gate.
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
		return api.VerifyResponse{}, fmt.Errorf("containerd runs this program with -stdin-media-type %s, not %q",
			ocispec.MediaTypeDescriptor, *mediaType)
	}
	if err := json.NewDecoder(io.LimitReader(stdin, maxDescriptorSize)).Decode(&request.Root); err != nil {
		return api.VerifyResponse{}, fmt.Errorf("read the descriptor: %w", err)
	}
	return api.VerifyMethod.Call(ctx, gateSocket, request)
}
