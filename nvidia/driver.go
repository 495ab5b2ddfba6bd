package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// ensureDriverLocked sets f.driver to a CDI description of the driver that matches the pod's GPUs
// and the files on the host. It prefers the host's CDI spec, and falls back to the spec in the
// agent's scan report. It does nothing if the pod has no GPUs, or if f.driver is still valid.
func (f *Fence) ensureDriverLocked(ctx context.Context) error {
	gpus := f.grant.PodGPUs()
	if len(gpus) == 0 {
		return nil
	}
	if f.driver != nil && f.driver.Found() && f.driver.Check(gpus) == nil {
		return nil
	}
	if _, err := os.Stat(f.host.HookPath); err != nil {
		return fmt.Errorf("gpuguard-hook must be installed beside the shim: %w", err)
	}

	hostDriver, hostErr := f.loadHostDriver(gpus)
	if hostErr == nil && hostDriver.Found() {
		f.driver = &hostDriver
		return nil
	}

	agentDriver, agentErr := f.loadAgentDriver(gpus)
	needsRescan := agentErr != nil || !agentDriver.Found()
	// A pod that has started without driver files does not wait for another scan.
	startedWithoutDriver := f.driver != nil && !f.driver.Found()
	var scanErr error
	if needsRescan && !startedWithoutDriver {
		scanErr = f.host.Rescan(ctx)
		agentDriver, agentErr = f.loadAgentDriver(gpus)
	}
	if agentErr == nil && agentDriver.Found() {
		if hostErr != nil {
			log.G(ctx).WithError(hostErr).Warn("using the agent's CDI spec in place of the host's")
		}
		f.driver = &agentDriver
		return nil
	}

	return f.handleMissingDriverLocked(ctx, cmp.Or(hostErr, agentErr), scanErr)
}

// loadHostDriver reads the host's CDI spec, and checks it against the GPUs. A missing spec is not an error.
func (f *Fence) loadHostDriver(gpus []inventory.GPU) (inject.Driver, error) {
	driver, err := inject.LoadDriver(f.config.CDISpecDirs)
	if err != nil {
		return driver, err
	}
	return driver, driver.Check(gpus)
}

// loadAgentDriver reads the CDI spec in the agent's scan report, and checks it against the GPUs.
// A missing spec is not an error.
func (f *Fence) loadAgentDriver(gpus []inventory.GPU) (inject.Driver, error) {
	driver := inject.ScannedDriver(f.lastScan().Spec, f.host.HookPath)
	return driver, driver.Check(gpus)
}

// handleMissingDriverLocked decides what happens when there is no usable CDI spec. Either it
// returns an error, or it lets the pod start with device nodes but no driver files. specErr is
// nil if there is no spec at all. scanErr is the error of the NVML scan, if a scan has failed.
func (f *Fence) handleMissingDriverLocked(ctx context.Context, specErr, scanErr error) error {
	// The host has a driver, but NVML does not work yet. Make the pod wait, because a container
	// that starts without the driver's files may fail and never be restarted.
	if specErr == nil && errors.Is(scanErr, inventory.ErrNVMLUnavailable) {
		specErr = errors.New("the driver's files are not known yet")
	}
	// The pod does not need a spec if the device plugin, a DRA driver or NVIDIA's runtime adds the files.
	injectedByOthers := f.record.InjectsDriver() || inject.IsNVIDIARuntime(f.host.Runtime)
	if specErr != nil && !injectedByOthers {
		return withScanError(specErr, scanErr)
	}

	if specErr == nil {
		specErr = fmt.Errorf("no CDI spec of kind %s in %q", inject.Kind, f.config.CDISpecDirs)
	}
	log.G(ctx).Warnf("%v: adding device nodes but no driver files", withScanError(specErr, scanErr))
	f.driver = &inject.Driver{}
	return nil
}
