package procview

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/rootfs"
)

func TestNarrowFollowsNoSymlinkOutOfTheContainer(t *testing.T) {
	root := rootfs.Root{Path: t.TempDir(), Descriptors: rootfs.OwnDescriptors}
	// The target does not exist, so code that followed the link would mount nothing and succeed.
	require.NoError(t, os.Symlink(filepath.Join(t.TempDir(), "outside"), filepath.Join(root.Path, "proc")))
	require.ErrorContains(t, Narrow(root, []string{"0000:17:00.0"}), "path escapes")
}
