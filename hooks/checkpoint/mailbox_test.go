package checkpoint

import (
	"os"
	"path/filepath"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
)

func TestMailboxTakeReadsWhatTheWorkloadWrote(t *testing.T) {
	box, err := openMailbox(t.TempDir())
	require.NoError(t, err)
	for answer, want := range map[string]sequence.Word{
		"\n":                        sequence.NoWord,
		"ok":                        sequence.NoWord,
		"unfinished\n":              sequence.NoWord,
		"finished\r\n":              sequence.Finished,
		"ok\nfinished":              sequence.Finished,
		"finished\ninterrupted\nok": sequence.Unfinished,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(box.dir, doneName), []byte(answer), 0))
		require.True(t, box.await())
		wrote, word := box.take()
		assert.True(t, wrote)
		assert.Equal(t, want, word, answer)
	}
	wrote, _ := box.take()
	assert.False(t, wrote)

	ended := make(chan bool)
	go func() { ended <- box.await() }()
	require.NoError(t, box.fifo.Close())
	assert.False(t, <-ended)
}

func TestAFullLogPipeBlocksNothing(t *testing.T) {
	path := filepath.Join(t.TempDir(), "stderr")
	require.NoError(t, unix.Mkfifo(path, 0o600))
	assert.False(t, openLog(path).open, "with no reader")
	reader, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	require.NoError(t, err)
	defer reader.Close()
	pipe := openLog(path)
	defer pipe.close()
	for range pipeCapacity {
		pipe.write("line")
	}
	first := make([]byte, 15)
	_, err = reader.Read(first)
	require.NoError(t, err)
	assert.Equal(t, "gpuguard: line\n", string(first))
}

func TestAVolumeInTheMailboxsWay(t *testing.T) {
	for option, want := range map[string]bool{"rw": true, "ro": false, "rro": false, "rshared": false} {
		spec := &specs.Spec{Mounts: []specs.Mount{{Destination: "/var/run/", Options: []string{option}}}}
		assert.Equal(t, want, canMountMailbox(spec), option)
	}
}
