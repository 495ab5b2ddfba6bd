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

// allocationState is a workload's grant, together with the inputs that it was resolved from.
type allocationState struct {
	// record is kubelet's record of the pod. It is empty for a standalone container.
	record allocation.Record
	// kernelDevices has the host's devices as the kernel reports them. Some UUIDs may be missing.
	kernelDevices inventory.Host
	// devices is kernelDevices, with the missing UUIDs filled in from the NVML scan if they are needed.
	devices inventory.Host
	grant   allocation.Grant
}

// readAllocation reads the host's devices and kubelet's record, and resolves the grant from them.
// If previous is not nil and has the same devices and record, readAllocation returns previous.
func (f *Fence) readAllocation(ctx context.Context, previous *allocationState) (allocationState, error) {
	state, err := f.readInputs(ctx)
	if err != nil {
		return allocationState{}, f.grantError(err)
	}
	if previous != nil && state.hasSameInputs(*previous) {
		return *previous, nil
	}

	err = f.resolveGrant(&state)
	// A new NVML scan can only supply missing UUIDs, so it is requested only if a UUID is missing.
	if err != nil && slices.ContainsFunc(state.kernelDevices.GPUs, lacksUUID) {
		scanErr := f.host.Rescan(ctx)
		err = f.resolveGrant(&state)
		err = withScanError(err, scanErr)
	}
	// A standalone container that requests "all" or an index does not need the UUIDs.
	if f.owner.Role == workload.Standalone && errors.Is(err, errUnknownUUID) {
		return state, nil
	}
	if err != nil {
		return allocationState{}, f.grantError(err)
	}
	return state, nil
}

func (f *Fence) grantError(err error) error {
	return fmt.Errorf("cannot tell which GPUs belong to %s: %w", f.owner.Pod, err)
}

// readInputs returns a state in which only kernelDevices and record are set.
func (f *Fence) readInputs(ctx context.Context) (allocationState, error) {
	sources := inventory.SystemSources()
	sources.GPUDir = f.host.GPUDir
	if !f.host.UnifiedCgroups {
		// Only the cgroup v1 rules need the list of possible MIG capabilities.
		sources.CapsDir = inventory.CapsDir
	}
	devices, err := sources.ReadHost()
	if err != nil {
		return allocationState{}, err
	}
	if f.owner.Role == workload.Standalone {
		return allocationState{kernelDevices: devices}, nil
	}

	record, err := f.host.Kubelet.Record(ctx, f.owner.Pod)
	if err != nil {
		return allocationState{}, err
	}
	return allocationState{kernelDevices: devices, record: record}, nil
}

func (s allocationState) hasSameInputs(other allocationState) bool {
	return reflect.DeepEqual(s.record, other.record) && reflect.DeepEqual(s.kernelDevices, other.kernelDevices)
}

func lacksUUID(gpu inventory.GPU) bool { return gpu.UUID == "" }

// resolveGrant sets state.devices and state.grant from the other fields of state. If a granted
// GPU has no UUID, resolveGrant sets both fields and returns errUnknownUUID.
func (f *Fence) resolveGrant(state *allocationState) error {
	state.devices = state.kernelDevices
	needsUUIDs := len(state.record.Allocations) > 0 || len(f.requested) > 0
	if needsUUIDs && slices.ContainsFunc(state.kernelDevices.GPUs, lacksUUID) {
		state.devices.GPUs = f.lastScan().FillUUIDs(state.kernelDevices.GPUs)
	}

	var err error
	if f.owner.Role == workload.Standalone {
		state.grant, err = allocation.ResolveStandaloneGrant(f.owner.Name, f.requested, state.devices)
	} else {
		state.grant, err = allocation.ResolveGrant(state.record, state.devices, inject.Resolver(f.config.CDISpecDirs))
	}
	if err != nil {
		return err
	}

	for _, gpu := range state.grant.PodGPUs() {
		if lacksUUID(gpu) {
			return fmt.Errorf("its device on %s: %w", gpu.BusID, errUnknownUUID)
		}
	}
	return nil
}

// lastScan returns the agent's latest NVML scan report, or an empty report if there is none.
func (f *Fence) lastScan() inventory.ScanReport {
	report, _ := statefile.Load[inventory.ScanReport](f.host.ScanPath)
	return report
}

// withScanError adds the error of a failed NVML scan to err. It returns nil if err is nil.
func withScanError(err, scanErr error) error {
	if err == nil {
		return nil
	}
	if scanErr == nil {
		return err
	}
	return fmt.Errorf("%w; and the gpuguard agent could not ask NVML: %w", err, scanErr)
}

// refreshLocked reads the grant again and updates the cgroup rules. The grant can change because
// kubelet allocates again if it has lost its record, and because devices appear on the host and
// disappear. If the grant cannot be read, the pod keeps its previous grant.
func (f *Fence) refreshLocked(ctx context.Context) error {
	state, err := f.readAllocation(ctx, &f.allocationState)
	// Kubelet never takes GPUs away from a running pod, but its checkpoint file can be lost.
	if err == nil && state.grant.PodDevices().Empty() && !f.grant.PodDevices().Empty() {
		err = errors.New("kubelet's record no longer lists the pod's GPUs")
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("keeping the pod's earlier grant")
		return nil
	}
	f.allocationState = state

	// On cgroup v1 a new cgroup copies its parent's rules, so the pod's rules must be
	// up to date before runc creates the next container's cgroup.
	f.forgetRemovedCgroupsLocked()
	return f.applyPolicyLocked()
}
