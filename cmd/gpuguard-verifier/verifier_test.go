package main

import (
	"context"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
)

func TestRunAllowsThePullWhenTheVerifierFails(t *testing.T) {
	validArgs := []string{
		"-name", "example.com/a:1",
		"-digest", "sha256:0",
		"-stdin-media-type", ocispec.MediaTypeDescriptor,
	}
	// Nothing is written to this pipe, so a read from it blocks.
	blockedStdin, pipeWriter := io.Pipe()
	defer pipeWriter.Close()

	for wantReason, tc := range map[string]struct {
		args  []string
		stdin io.Reader
	}{
		"the gate is not running": {validArgs, strings.NewReader("{}")},
		"read the descriptor":     {validArgs, strings.NewReader("<")},
		"not defined: -later":     {[]string{"-later"}, nil},
		"-stdin-media-type":       {nil, nil},
		"deadline exceeded":       {validArgs, blockedStdin},
	} {
		testTimeout := time.Minute
		if tc.stdin == blockedStdin {
			testTimeout = time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
		allow, reason := run(ctx, filepath.Join(t.TempDir(), "s"), tc.args, tc.stdin)
		cancel()
		assert.True(t, allow)
		assert.Contains(t, reason, wantReason)
	}
}
