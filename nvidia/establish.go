package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/grant"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/scan"
)

// holding is a workload's grant, and the facts that it was made from.
type holding struct {
	record grant.Record
	// surveyed is as the kernel tells it, and devices has NVML's UUIDs too.
	surveyed, devices inventory.Host
	grant             grant.Grant
}

// establish makes the grant, unless the facts are still those of the last one.
func (g *Guard) establish(ctx context.Context, c workload.Container, requested []string, last *holding) (holding, error) {
	var h holding
	var err error
	sources := inventory.System()
	sources.GPUDir = g.host.GPUDir
	if h.surveyed, err = sources.Survey(); err == nil && c.Role != workload.Standalone {
		h.record, err = g.host.Kubelet.Record(ctx, g.pod)
	}
	if err == nil && last != nil && reflect.DeepEqual(h.record, last.record) && reflect.DeepEqual(h.surveyed, last.surveyed) {
		return *last, nil
	}
	if err == nil {
		err = g.resolve(&h, c, requested)
		// Only NVML can tell more, and only of a device that it may have to name.
		if err != nil && slices.ContainsFunc(h.surveyed.GPUs, lacksUUID) {
			scanErr := g.rescan(ctx)
			err = withScanFault(g.resolve(&h, c, requested), scanErr)
		}
	}
	if err != nil {
		return h, fmt.Errorf("cannot tell which GPUs belong to %s: %w", g.pod, err)
	}
	return h, nil
}

func lacksUUID(gpu inventory.GPU) bool { return gpu.UUID == "" }

func (g *Guard) resolve(h *holding, c workload.Container, requested []string) (err error) {
	h.devices = h.surveyed
	if (len(h.record.Allocations) > 0 || len(requested) > 0) && slices.ContainsFunc(h.surveyed.GPUs, lacksUUID) {
		h.devices.GPUs = g.lastScan().Name(h.surveyed.GPUs)
	}
	if c.Role == workload.Standalone {
		h.grant, err = grant.Requested(c.Name, requested, h.devices)
	} else {
		h.grant, err = grant.Establish(h.record, h.devices, inject.Resolver(g.settings.CDISpecDirs))
	}
	if i := slices.IndexFunc(h.grant.Pod(), lacksUUID); i >= 0 {
		return fmt.Errorf("the UUID of its device on %s is not known", h.grant.Pod()[i].BusID)
	}
	return err
}

// lastScan is empty where the agent has published none.
func (g *Guard) lastScan() scan.Report {
	report, _ := statefile.Load[scan.Report](g.host.ScanPath)
	return report
}

func (g *Guard) rescan(ctx context.Context) error {
	if g.host.Rescan == nil {
		return nil
	}
	return g.host.Rescan(ctx)
}

func withScanFault(err, scanErr error) error {
	if err == nil || scanErr == nil {
		return err
	}
	return fmt.Errorf("%w; and the gpuguard agent could not ask NVML: %w", err, scanErr)
}

// findDriver makes sure of a description of the driver that fits the pod's GPUs
// and the host's files: the host's CDI spec, and otherwise the agent's.
func (g *Guard) findDriver(ctx context.Context) error {
	gpus := g.grant.Pod()
	if len(gpus) == 0 || g.driver != nil && g.driver.Found() && g.driver.Check(gpus) == nil {
		return nil
	}
	if _, err := os.Stat(g.host.HookPath); err != nil {
		return fmt.Errorf("gpuguard-hook must be installed beside the shim: %w", err)
	}
	hosts, hostErr := inject.LoadDriver(g.settings.CDISpecDirs)
	if hostErr = cmp.Or(hostErr, hosts.Check(gpus)); hosts.Found() && hostErr == nil {
		g.driver = &hosts
		return nil
	}
	scanned := inject.ScannedDriver(g.lastScan().Spec, g.host.HookPath)
	err, scanErr := scanned.Check(gpus), error(nil)
	// A pod that has begun without driver files does not wait for them again.
	if (err != nil || !scanned.Found()) && (g.driver == nil || g.driver.Found()) {
		scanErr = g.rescan(ctx)
		scanned = inject.ScannedDriver(g.lastScan().Spec, g.host.HookPath)
		err = scanned.Check(gpus)
	}
	switch fault := cmp.Or(hostErr, err); {
	case scanned.Found() && err == nil:
		if hostErr != nil {
			log.G(ctx).WithError(hostErr).Warn("using the agent's CDI spec in place of the host's")
		}
	// A spec that others make up for is no reason to keep the pod waiting.
	case fault == nil || g.record.BringsDriver() || inject.IsNVIDIARuntime(g.host.Runtime):
		fault = cmp.Or(fault, fmt.Errorf("no CDI spec of kind %s in %q", inject.Kind, g.settings.CDISpecDirs))
		log.G(ctx).Warnf("%v: adding device nodes but no driver files", withScanFault(fault, scanErr))
		scanned = inject.Driver{}
	default:
		return withScanFault(fault, scanErr)
	}
	g.driver = &scanned
	return nil
}

// refresh follows kubelet, which allocates again if it has lost its record, and
// the host, whose devices come and go. The caller holds mu.
func (g *Guard) refresh(ctx context.Context, c workload.Container) error {
	now, err := g.establish(ctx, c, nil, &g.holding)
	// A pod's GPUs never go back while it runs, but the file can be lost.
	if err == nil && now.grant.PodShare().Empty() && !g.grant.PodShare().Empty() {
		err = errors.New("kubelet's record no longer lists the pod's GPUs")
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("keeping the pod's earlier grant")
		return nil
	}
	g.holding = now
	// On v1 a new cgroup copies its parent's rules, so they must be right first.
	if g.podGroup != nil && !g.policy.Equal(g.policyFor(g.grant.PodShare())) {
		return g.fencePod(*g.podGroup)
	}
	return nil
}
