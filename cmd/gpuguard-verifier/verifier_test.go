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

func TestItsOwnFailureAllows(t *testing.T) {
	good := []string{"-name", "example.com/a:1", "-digest", "sha256:0", "-stdin-media-type", ocispec.MediaTypeDescriptor}
	silent, open := io.Pipe()
	defer open.Close()
	for want, c := range map[string]struct {
		args  []string
		stdin io.Reader
	}{
		"the gate is not running": {good, strings.NewReader("{}")},
		"read the descriptor":     {good, strings.NewReader("<")},
		"not defined: -later":     {[]string{"-later"}, nil},
		"-stdin-media-type":       {nil, nil},
		"deadline exceeded":       {good, silent},
	} {
		limit := time.Minute
		if c.stdin == silent {
			limit = time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		allow, reason := run(ctx, filepath.Join(t.TempDir(), "s"), c.args, c.stdin)
		cancel()
		assert.True(t, allow)
		assert.Contains(t, reason, want)
	}
}
