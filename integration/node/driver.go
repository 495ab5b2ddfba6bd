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
	// DriverRoot holds the simulated driver's files. A real driver container uses the same directory.
	DriverRoot = "/run/nvidia/driver"
	// DriverVersion is the driver version that the node starts with.
	DriverVersion = "570.10.01"
	// NewerDriverVersion is the version that tests upgrade the driver to.
	NewerDriverVersion = "580.20.02"

	// NVMLHangFile is the path of a file. While the file exists, the simulated NVML blocks during initialization.
	NVMLHangFile = workDir + "/nvml-hangs"
	// CDISpec is the path of the node's CDI spec for the GPUs. It exists only in tests that create it.
	CDISpec = "/etc/cdi/nvidia.json"
)

// InstallDriver replaces everything under root with the files of one version of the simulated driver.
func InstallDriver(ctx context.Context, root, version string) error {
	if err := os.RemoveAll(root); err != nil {
		return err
	}
	if err := os.MkdirAll(root, 0o755); err != nil {
		return err
	}
	_, err := Run(ctx, "cp", "-dR", filepath.Join(buildDir(), "driver", version, "usr"), root)
	return err
}

// LoadDriver sets the version that the simulated kernel module reports.
func LoadDriver(version string) error {
	return WriteFile(driverProcDir+"/version", "NVRM version: NVIDIA UNIX Open Kernel Module  "+version+"  Release Build\n")
}

// setUpDriver installs and loads [DriverVersion]. It also cleans up after tests, so it runs every step even if one fails.
func setUpDriver(ctx context.Context) error {
	installErr := InstallDriver(ctx, DriverRoot, DriverVersion)
	// A driver container has the device nodes too, and NVIDIA's runtime looks for some of them only there.
	linkErr := os.Symlink("/dev", DriverRoot+"/dev")
	loadErr := LoadDriver(DriverVersion)
	return errors.Join(installErr, linkErr, loadErr)
}

// RestoreDriverLater undoes the test's changes to the driver when the test ends.
func RestoreDriverLater(t *testing.T) {
	t.Helper()
	undo(t, setUpDriver)
}

// WaitScan waits until the agent has published a GPU scan for which check returns true.
func WaitScan(ctx context.Context, check func(inventory.ScanReport) bool) error {
	return Eventually(ctx, Timeout(), "the agent's scan of the GPUs", func() error {
		report, err := statefile.Load[inventory.ScanReport](paths.GPUScan)
		if err != nil {
			return err
		}
		if !check(report) {
			return errors.New("the latest scan does not pass the check")
		}
		return nil
	})
}
