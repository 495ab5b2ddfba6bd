package oci

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASymlinkDoesNotLeadOutOfTheContainer(t *testing.T) {
	rootfs := t.TempDir()
	// The target does not exist, so a hook that followed the link would succeed, and mount nothing.
	require.NoError(t, os.Symlink(filepath.Join(t.TempDir(), "outside"), filepath.Join(rootfs, "proc")))
	require.ErrorContains(t, Run([]string{"narrow-procfs", rootfs, "0000:17:00.0"}), "path escapes")
}
