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

func TestAProcessRunsOnlyAfterItsPreparation(t *testing.T) {
	for _, fault := range []error{nil, errors.New("no cgroup")} {
		// It waits for a line as runc's first process does for "runc start".
		process := exec.CommandContext(t.Context(), "sh", "-c", "read -r line && cat file")
		var output strings.Builder
		process.Dir, process.Stdout = t.TempDir(), &output
		release, err := process.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, process.Start())

		released := make(chan struct{})
		err = whileStopped(process.Process.Pid, func() error {
			<-released
			time.Sleep(100 * time.Millisecond)
			return errors.Join(os.WriteFile(process.Dir+"/file", []byte("prepared"), 0o600), fault)
		}, func() error {
			defer close(released)
			_, err := io.WriteString(release, "\n")
			return err
		})
		require.ErrorIs(t, err, fault)
		if err := process.Wait(); fault == nil {
			assert.Equal(t, "prepared", output.String())
		} else {
			require.ErrorContains(t, err, "killed")
			assert.Empty(t, output.String())
		}
	}
}
