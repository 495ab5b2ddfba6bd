package nvidia

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWhileStoppedRunsTheProcessOnlyAfterPrepareSucceeds(t *testing.T) {
	for _, prepareErr := range []error{nil, errors.New("no cgroup")} {
		// The shell waits for a line of input, as runc's init process waits for "runc start".
		process := exec.CommandContext(t.Context(), "sh", "-c", "read -r line && cat file")
		var output strings.Builder
		process.Dir = t.TempDir()
		process.Stdout = &output
		stdin, err := process.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, process.Start())

		started := make(chan struct{})
		prepare := func() error {
			<-started
			time.Sleep(100 * time.Millisecond)
			writeErr := os.WriteFile(process.Dir+"/file", []byte("prepared"), 0o600)
			return errors.Join(writeErr, prepareErr)
		}
		start := func() error {
			defer close(started)
			_, err := io.WriteString(stdin, "\n")
			return err
		}
		err = whileStopped(process.Process.Pid, prepare, start)
		require.ErrorIs(t, err, prepareErr)

		waitErr := process.Wait()
		if prepareErr == nil {
			assert.Equal(t, "prepared", output.String())
		} else {
			require.ErrorContains(t, waitErr, "killed")
			assert.Empty(t, output.String())
		}
	}
}
