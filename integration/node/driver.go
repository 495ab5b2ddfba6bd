package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	// DriverRoot has the stand-in driver's files, where a driver container would put them.
	DriverRoot = "/run/nvidia/driver"
	// DriverVersion is the one that the node starts with.
	DriverVersion = "570.10.01"
	// NewerDriverVersion is the one to upgrade to.
	NewerDriverVersion = "580.20.02"

	// NVMLHangs is a file that keeps the stand-in NVML from starting.
	NVMLHangs = workDir + "/nvml-hangs"
	// CDISpec is where the host's own spec is, in tests that give it one.
	CDISpec = "/etc/cdi/nvidia.json"
)

// InstallDriver puts a version of the driver's files under a root, in place of any others.
func InstallDriver(ctx context.Context, root, version string) error {
	if err := errors.Join(os.RemoveAll(root), os.MkdirAll(root, 0o755)); err != nil {
		return err
	}
	_, err := Run(ctx, "cp", "-dR", filepath.Join(buildDir(), "driver", version, "usr"), root)
	return err
}

// LoadDriver has the simulated kernel module report a version.
func LoadDriver(version string) error {
	return WriteFile(driverProcDir+"/version", "NVRM version: NVIDIA UNIX Open Kernel Module  "+version+"  Release Build\n")
}

func setUpDriver(ctx context.Context) error {
	// A driver container has the nodes too, and NVIDIA's runtime looks for some only there.
	return errors.Join(InstallDriver(ctx, DriverRoot, DriverVersion), os.Symlink("/dev", DriverRoot+"/dev"), LoadDriver(DriverVersion))
}

// RestoreDriverLater undoes the test's changes to the driver when it ends.
func RestoreDriverLater(t *testing.T) {
	t.Helper()
	undo(t, setUpDriver)
}

// WaitScan waits until the agent has published a scan that passes a check.
func WaitScan(ctx context.Context, check func(inventory.ScanReport) bool) error {
	return Eventually(ctx, Timeout(), "the agent's scan of the GPUs", func() error {
		report, err := statefile.Load[inventory.ScanReport](paths.GPUScan)
		if err == nil && !check(report) {
			return errors.New("it is not yet the one expected")
		}
		return err
	})
}
