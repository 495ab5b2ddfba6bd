package rootfs

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRestrictProcGPUsDoesNotFollowASymlinkOutOfTheContainer(t *testing.T) {
	root := Root{Path: t.TempDir(), Descriptors: OwnDescriptors}
	// The target does not exist, so code that followed the link would mount nothing and succeed.
	require.NoError(t, os.Symlink(filepath.Join(t.TempDir(), "outside"), filepath.Join(root.Path, "proc")))
	require.ErrorContains(t, RestrictProcGPUs(root, []string{"0000:17:00.0"}), "path escapes")
}
