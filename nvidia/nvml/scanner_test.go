package nvml

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// newRoot returns a fake driver root. A scanner from newScanner runs the shell script to scan it.
func newRoot(t *testing.T, script string) string {
	t.Helper()
	root := t.TempDir()
	require.NoError(t, os.MkdirAll(root+"/usr/lib64", 0o755))
	require.NoError(t, os.WriteFile(root+"/usr/lib64/libnvidia-ml.so.1", nil, 0o600))
	require.NoError(t, os.WriteFile(root+"/scan", []byte(script), 0o600))
	return root
}

func newScanner(t *testing.T, roots ...string) *Scanner {
	t.Helper()
	return &Scanner{
		Roots:   func() []string { return roots },
		Command: []string{"sh", "-c", `cd "$0" && . ./scan`},
		Timeout: time.Minute,
		Path:    filepath.Join(t.TempDir(), "gpus.json"),
	}
}

func loadReport(t *testing.T, s *Scanner) inventory.ScanReport {
	t.Helper()
	report, err := statefile.Load[inventory.ScanReport](s.Path)
	require.NoError(t, err)
	return report
}

func TestScanPublishesTheFirstRootThatWorks(t *testing.T) {
	s := newScanner(t,
		t.TempDir(),
		newRoot(t, "exit 1"),
		newRoot(t, `echo '{"driverVersion": "3"}'`),
		newRoot(t, `echo '{"driverVersion": "4"}'`),
	)
	require.NoError(t, s.Scan(t.Context()))
	assert.Equal(t, "3", loadReport(t, s).DriverVersion)
}

func TestScanFailureReturnsTheCauseAndKeepsTheLastReport(t *testing.T) {
	for wantErr, roots := range map[string][]string{
		"set fence.driver_roots":          {t.TempDir()},
		"Driver/library version mismatch": {newRoot(t, "echo Driver/library version mismatch >&2; exit 1")},
		"segmentation fault":              {newRoot(t, "ulimit -c 0; kill -SEGV $$")},
	} {
		s := newScanner(t, roots...)
		require.NoError(t, statefile.Save(s.Path, inventory.ScanReport{DriverVersion: "last"}))
		require.ErrorContains(t, s.Scan(t.Context()), wantErr)
		assert.Equal(t, "last", loadReport(t, s).DriverVersion)
	}
}

func TestScanPublishesTheOtherGPUsWhenOneFails(t *testing.T) {
	s := newScanner(t, newRoot(t, `echo '{"gpus": [{"uuid": "GPU-a"}], "faults": ["GPU 1: lost"]}'`))
	require.ErrorContains(t, s.Scan(t.Context()), "GPU 1: lost")
	assert.Len(t, loadReport(t, s).GPUs, 1)
}

func TestScanStartsNoNewProcessWhileOneIsStuck(t *testing.T) {
	// The background process keeps stdout open after the script is killed, like a process that is stuck in the kernel.
	root := newRoot(t, `if [ -e fixed ]; then echo {}; exit; fi
		(while [ -e scan ] && [ ! -e fixed ]; do sleep 0.02; done) &
		echo >>started; wait`)
	s := newScanner(t, root)
	s.Timeout = time.Second

	canceledCtx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, s.Scan(canceledCtx), context.Canceled)
	for range 3 {
		require.ErrorIs(t, s.Scan(t.Context()), inventory.ErrNVMLUnavailable)
	}
	started, err := os.ReadFile(root + "/started")
	require.NoError(t, err)
	assert.Equal(t, "\n", string(started))

	require.NoError(t, os.WriteFile(root+"/fixed", nil, 0o600))
	require.Eventually(t, func() bool { return s.Scan(t.Context()) == nil }, time.Minute, 10*time.Millisecond)
}
