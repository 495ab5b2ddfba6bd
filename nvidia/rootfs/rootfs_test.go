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

func read(root Root, name string) (data []byte, err error) {
	err = root.Read(name, func(file *io.SectionReader) error { data, err = io.ReadAll(file); return err })
	return data, err
}

func TestLinksResolveInsideTheRoot(t *testing.T) {
	for name, prefix := range map[string]string{"absolute": "", "climbing": strings.Repeat("../", 30)} {
		t.Run(name, func(t *testing.T) {
			root, outside := Root{t.TempDir(), OwnDescriptors}, t.TempDir()
			require.NoError(t, os.WriteFile(outside+"/secret", []byte("the host's"), 0o600))
			require.NoError(t, os.Symlink(prefix+outside, root.Path+"/etc"))
			require.NoError(t, os.Symlink(prefix+outside+"/secret", root.Path+"/file"))

			assert.False(t, root.Exists("/etc/secret"))
			_, err := read(root, "/file")
			require.ErrorIs(t, err, fs.ErrNotExist)

			require.NoError(t, root.WriteFile("/etc/secret", []byte("the container's")))
			require.NoError(t, root.Symlink("secret", "/etc/link"))
			require.NoError(t, root.WriteFile("/file", []byte("in place of the link")))
			text, err := read(root, "/etc/link")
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

func TestReadLeavesSpecialFilesAlone(t *testing.T) {
	root := Root{t.TempDir(), OwnDescriptors}
	require.NoError(t, unix.Mkfifo(root.Path+"/fifo", 0o600))
	_, err := read(root, "/fifo")
	require.ErrorIs(t, err, fs.ErrInvalid)

	// It stands for kmsg, of the same type and size.
	data, err := read(Root{"/proc", OwnDescriptors}, "/uptime")
	require.NoError(t, err)
	assert.Empty(t, data)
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
