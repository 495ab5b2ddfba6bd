package nvidia

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

var errUnknownUUID = errors.New("the UUID is not known")

// allocationState is a workload's grant, and the facts that it was made from.
type allocationState struct {
	record allocation.Record
	// surveyed is as the kernel tells it, and devices has NVML's UUIDs too.
	surveyed, devices inventory.Host
	grant             allocation.Grant
}

// readAllocation makes the grant, unless the facts are still those of the last one.
func (g *Fence) readAllocation(ctx context.Context, last *allocationState) (allocationState, error) {
	var h allocationState
	var err error
	sources := inventory.System()
	sources.GPUDir = g.host.GPUDir
	if !g.host.UnifiedCgroups {
		sources.CapsDir = inventory.CapsDir
	}
	standalone := g.owner.Role == workload.Standalone
	if h.surveyed, err = sources.ReadHost(); err == nil && !standalone {
		h.record, err = g.host.Kubelet.Record(ctx, g.owner.Pod)
	}
	if err == nil && last != nil && reflect.DeepEqual(h.record, last.record) && reflect.DeepEqual(h.surveyed, last.surveyed) {
		return *last, nil
	}
	if err == nil {
		err = g.resolveGrant(&h)
		// Only NVML can tell more, and only of a device that it may have to name.
		if err != nil && slices.ContainsFunc(h.surveyed.GPUs, lacksUUID) {
			scanErr := g.host.Rescan(ctx)
			err = withScanError(g.resolveGrant(&h), scanErr)
		}
	}
	// Who asks for "all" or an index needs no names.
	if err != nil && (!standalone || !errors.Is(err, errUnknownUUID)) {
		return h, fmt.Errorf("cannot tell which GPUs belong to %s: %w", g.owner.Pod, err)
	}
	return h, nil
}

func lacksUUID(gpu inventory.GPU) bool { return gpu.UUID == "" }

func (g *Fence) resolveGrant(h *allocationState) (err error) {
	h.devices = h.surveyed
	if (len(h.record.Allocations) > 0 || len(g.requested) > 0) && slices.ContainsFunc(h.surveyed.GPUs, lacksUUID) {
		h.devices.GPUs = g.lastScan().FillUUIDs(h.surveyed.GPUs)
	}
	if g.owner.Role == workload.Standalone {
		h.grant, err = allocation.ResolveStandaloneGrant(g.owner.Name, g.requested, h.devices)
	} else {
		h.grant, err = allocation.ResolveGrant(h.record, h.devices, inject.Resolver(g.config.CDISpecDirs))
	}
	if i := slices.IndexFunc(h.grant.PodGPUs(), lacksUUID); i >= 0 {
		return fmt.Errorf("its device on %s: %w", h.grant.PodGPUs()[i].BusID, errUnknownUUID)
	}
	return err
}

// lastScan is empty where the agent has published none.
func (g *Fence) lastScan() inventory.ScanReport {
	report, _ := statefile.Load[inventory.ScanReport](g.host.ScanPath)
	return report
}

func withScanError(err, scanErr error) error {
	if err == nil || scanErr == nil {
		return err
	}
	return fmt.Errorf("%w; and the gpuguard agent could not ask NVML: %w", err, scanErr)
}

// refreshLocked follows kubelet, which allocates again if it has lost its record, and
// the host, whose devices come and go. The caller holds mu.
func (g *Fence) refreshLocked(ctx context.Context) error {
	now, err := g.readAllocation(ctx, &g.allocationState)
	// A pod's GPUs never go back while it runs, but the file can be lost.
	if err == nil && now.grant.PodDevices().Empty() && !g.grant.PodDevices().Empty() {
		err = errors.New("kubelet's record no longer lists the pod's GPUs")
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("keeping the pod's earlier grant")
		return nil
	}
	g.allocationState = now
	// On v1 a new cgroup copies its parent's rules, so they must be right first.
	g.forgetRemovedCgroupsLocked()
	return g.applyPolicyLocked()
}
