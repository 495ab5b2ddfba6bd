package commands

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEstimateRejectsBadInput(t *testing.T) {
	for args, want := range map[string]string{
		"":                     "name an image",
		"a b":                  `unexpected argument "b"`,
		"Train:1":              `"Train:1" is not an image's name`,
		"--request 50% app":    `--request: "50%" is not a size`,
		"--request lots app":   `--request: "lots" is not a size`,
		"--username robot app": "the password is over the limit",
	} {
		root := newRoot(nodePaths{})
		root.Reader = strings.NewReader(strings.Repeat("x", 2*maxPasswordSize))
		require.ErrorContains(t, root.Run(t.Context(), strings.Fields("gpuguard estimate "+args)), want)
	}
}
