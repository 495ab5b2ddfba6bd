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

// ensureDriverLocked makes sure of a description of the driver that fits the pod's GPUs
// and the host's files: the host's CDI spec, and otherwise the agent's.
func (g *Fence) ensureDriverLocked(ctx context.Context) error {
	gpus := g.grant.PodGPUs()
	if len(gpus) == 0 || g.driver != nil && g.driver.Found() && g.driver.Check(gpus) == nil {
		return nil
	}
	if _, err := os.Stat(g.host.HookPath); err != nil {
		return fmt.Errorf("gpuguard-hook must be installed beside the shim: %w", err)
	}
	hosts, hostErr := inject.LoadDriver(g.config.CDISpecDirs)
	if hostErr = cmp.Or(hostErr, hosts.Check(gpus)); hosts.Found() && hostErr == nil {
		g.driver = &hosts
		return nil
	}
	scanned := inject.ScannedDriver(g.lastScan().Spec, g.host.HookPath)
	err, scanErr := scanned.Check(gpus), error(nil)
	// A pod that has begun without driver files does not wait for them again.
	if (err != nil || !scanned.Found()) && (g.driver == nil || g.driver.Found()) {
		scanErr = g.host.Rescan(ctx)
		scanned = inject.ScannedDriver(g.lastScan().Spec, g.host.HookPath)
		err = scanned.Check(gpus)
	}
	fault := cmp.Or(hostErr, err)
	// The host has a driver, and a container that starts without it may not start again.
	if fault == nil && errors.Is(scanErr, inventory.ErrNVMLUnavailable) {
		fault = errors.New("the driver's files are not known yet")
	}
	switch {
	case scanned.Found() && err == nil:
		if hostErr != nil {
			log.G(ctx).WithError(hostErr).Warn("using the agent's CDI spec in place of the host's")
		}
	// A spec that others make up for is no reason to keep the pod waiting.
	case fault == nil || g.record.InjectsDriver() || inject.IsNVIDIARuntime(g.host.Runtime):
		fault = cmp.Or(fault, fmt.Errorf("no CDI spec of kind %s in %q", inject.Kind, g.config.CDISpecDirs))
		log.G(ctx).Warnf("%v: adding device nodes but no driver files", withScanError(fault, scanErr))
		scanned = inject.Driver{}
	default:
		return withScanError(fault, scanErr)
	}
	g.driver = &scanned
	return nil
}
