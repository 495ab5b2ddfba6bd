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

func readFile(root Root, name string) (data []byte, err error) {
	err = root.Read(name, func(file *io.SectionReader) error {
		data, err = io.ReadAll(file)
		return err
	})
	return data, err
}

func TestRootResolvesSymlinksInsideTheContainer(t *testing.T) {
	for name, prefix := range map[string]string{"absolute": "", "relative": strings.Repeat("../", 30)} {
		t.Run(name, func(t *testing.T) {
			root := Root{Path: t.TempDir(), Descriptors: OwnDescriptors}
			outside := t.TempDir()
			require.NoError(t, os.WriteFile(outside+"/secret", []byte("host data"), 0o600))
			require.NoError(t, os.Symlink(prefix+outside, root.Path+"/etc"))
			require.NoError(t, os.Symlink(prefix+outside+"/secret", root.Path+"/file"))

			assert.False(t, root.Exists("/etc/secret"))
			_, err := readFile(root, "/file")
			require.ErrorIs(t, err, fs.ErrNotExist)

			require.NoError(t, root.WriteFile("/etc/secret", []byte("container data")))
			require.NoError(t, root.Symlink("secret", "/etc/link"))
			require.NoError(t, root.WriteFile("/file", []byte("in place of the link")))
			text, err := readFile(root, "/etc/link")
			require.NoError(t, err)
			assert.Equal(t, "container data", string(text))

			outsideFiles, err := filepath.Glob(outside + "/*")
			require.NoError(t, err)
			assert.Equal(t, []string{outside + "/secret"}, outsideFiles)
			text, err = os.ReadFile(outsideFiles[0])
			require.NoError(t, err)
			assert.Equal(t, "host data", string(text))
		})
	}
}

func TestReadDoesNotReadSpecialFiles(t *testing.T) {
	root := Root{Path: t.TempDir(), Descriptors: OwnDescriptors}
	require.NoError(t, unix.Mkfifo(root.Path+"/fifo", 0o600))
	_, err := readFile(root, "/fifo")
	require.ErrorIs(t, err, fs.ErrInvalid)

	// Like /proc/kmsg, /proc/uptime is a regular file of size 0.
	data, err := readFile(Root{Path: "/proc", Descriptors: OwnDescriptors}, "/uptime")
	require.NoError(t, err)
	assert.Empty(t, data)
}

func TestWriteFileFailureNamesThePathAndLeavesNoTemporaryFile(t *testing.T) {
	root := Root{Path: t.TempDir(), Descriptors: OwnDescriptors}
	require.NoError(t, os.Mkdir(root.Path+"/dir", 0o755))
	require.NoError(t, os.Symlink("loop", root.Path+"/loop"))
	require.ErrorContains(t, root.WriteFile("/dir", nil), `"/dir" in the container`)
	require.ErrorIs(t, root.WriteFile("/loop/file", nil), unix.ELOOP)
	entries, err := os.ReadDir(root.Path)
	require.NoError(t, err)
	assert.Len(t, entries, 2)
}
