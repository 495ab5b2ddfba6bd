// Package nvidia implements the Fence feature. It reads a workload's grant, which is the set
// of GPU devices that the workload may use. It then edits the OCI specs of the workload's
// containers to match the grant, and sets device rules on the workload's cgroup.
package nvidia

import (
	"context"
	"slices"
	"sync"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inject"
)

// HostConfig has the paths and callbacks through which a [Fence] uses the host.
type HostConfig struct {
	// GPUDir is inventory.ProcDir on a real host.
	GPUDir  string
	Kubelet allocation.Kubelet
	// HookPath is the path of the gpuguard-hook binary.
	HookPath       string
	UnifiedCgroups bool
	// Runtime is the OCI runtime that the shim runs. It is empty for the default, runc.
	Runtime string

	// ScanPath is the file to which the agent writes its NVML scan report.
	ScanPath string
	// Rescan makes the agent update the scan report, and waits for the update.
	Rescan func(context.Context) error
	// Record writes a finding of audit mode to the journal.
	Record func(journal.Entry)
}

// Fence restricts one pod, or one standalone container, to its granted devices. It keeps the
// config that it was created with, so that all of a pod's containers are treated alike.
type Fence struct {
	host   HostConfig
	config config.Fence
	// owner is the container that the fence was created for: normally the pod's sandbox,
	// or else a standalone container.
	owner workload.Container
	// requested has the GPUs that a standalone container names in its annotation.
	requested []string

	// mu guards the fields below. The fields above do not change after NewFence has returned.
	// mu is held across slow work: reading procfs, kubelet's files and CDI specs, writing cgroup
	// rules, and the callbacks in host. Kubelet.Fallback and Rescan call the agent, and one Rescan
	// can take 30 seconds. The only lock of gpuguard that is taken while mu is held is the
	// journal queue's lock, in Record.
	mu sync.Mutex
	allocationState
	// driver is nil until the pod has needed the driver's files.
	driver *inject.Driver
	fenced []fencedGroup
}

// NewFence reads the grant of a sandbox or a standalone container. requested has the GPUs that
// a standalone container names in its annotation.
//
// NewFence makes every check that is possible this early, because kubelet retries a failed
// sandbox, but may not retry a failed container.
func NewFence(
	ctx context.Context, host HostConfig, cfg config.Fence, owner workload.Container, requested []string,
) (*Fence, error) {
	f := &Fence{host: host, config: cfg, owner: owner, requested: requested}
	if owner.Role != workload.Standalone && slices.Contains(cfg.ExemptNamespaces, owner.Pod.Namespace) {
		f.config.Mode = config.Off
	}
	if f.config.Mode == config.Off {
		return f, nil
	}

	err := f.loadGrantAndDriver(ctx)
	if err != nil && f.config.Mode == config.Audit {
		f.reportFinding(ctx, "", "the fence would refuse this pod: "+err.Error())
		f.config.Mode = config.Off
		return f, nil
	}
	return f, err
}

// loadGrantAndDriver is part of NewFence. It does not take mu, because the fence is not shared yet.
func (f *Fence) loadGrantAndDriver(ctx context.Context) error {
	state, err := f.readAllocation(ctx, nil)
	if err != nil {
		return err
	}
	f.allocationState = state
	return f.ensureDriverLocked(ctx)
}

// policyForLocked returns the device policy that allows the granted devices, and no other GPU devices.
func (f *Fence) policyForLocked(granted allocation.DeviceSet) devicefilter.Policy {
	return devicefilter.For(f.devices, granted.GPUs, granted.Nodes)
}
