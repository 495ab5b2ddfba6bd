package rootfs

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestLinksResolveInsideTheRoot(t *testing.T) {
	for name, prefix := range map[string]string{"absolute": "", "climbing": strings.Repeat("../", 30)} {
		t.Run(name, func(t *testing.T) {
			root, outside := Root{t.TempDir(), OwnDescriptors}, t.TempDir()
			require.NoError(t, os.WriteFile(outside+"/secret", []byte("the host's"), 0o600))
			require.NoError(t, os.Symlink(prefix+outside, root.Path+"/etc"))
			require.NoError(t, os.Symlink(prefix+outside+"/secret", root.Path+"/file"))

			assert.False(t, root.Exists("/etc/secret"))
			_, err := root.Open("/file")
			require.ErrorIs(t, err, fs.ErrNotExist)

			require.NoError(t, root.WriteFile("/etc/secret", []byte("the container's")))
			require.NoError(t, root.Symlink("secret", "/etc/link"))
			require.NoError(t, root.WriteFile("/file", []byte("in place of the link")))
			file, err := root.Open("/etc/link")
			require.NoError(t, err)
			defer file.Close()
			text, err := io.ReadAll(file)
			require.NoError(t, err)
			assert.Equal(t, "the container's", string(text))

			left, err := filepath.Glob(outside + "/*")
			require.NoError(t, err)
			assert.Equal(t, []string{outside + "/secret"}, left)
			text, err = os.ReadFile(left[0])
			require.NoError(t, err)
			assert.Equal(t, "the host's", string(text))
		})
	}
}

func TestOpenDoesNotWaitOnAFIFO(t *testing.T) {
	root := Root{t.TempDir(), OwnDescriptors}
	require.NoError(t, unix.Mkfifo(root.Path+"/fifo", 0o600))
	_, err := root.Open("/fifo")
	require.ErrorIs(t, err, fs.ErrInvalid)
}

func TestAFailedWriteNamesThePathAndLeavesNothing(t *testing.T) {
	root := Root{t.TempDir(), OwnDescriptors}
	require.NoError(t, os.Mkdir(root.Path+"/dir", 0o755))
	require.NoError(t, os.Symlink("loop", root.Path+"/loop"))
	require.ErrorContains(t, root.WriteFile("/dir", nil), `"/dir" in the container`)
	require.ErrorIs(t, root.WriteFile("/loop/file", nil), unix.ELOOP)
	entries, err := os.ReadDir(root.Path)
	require.NoError(t, err)
	assert.Len(t, entries, 2)
}
