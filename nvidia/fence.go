// Package nvidia is the fence: it ties a workload's grant to the edits of its
// specs and to the rules on its cgroup.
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

// HostConfig is where a [Fence] gets its facts.
type HostConfig struct {
	// GPUDir is inventory.ProcDir on a real host.
	GPUDir  string
	Kubelet allocation.Kubelet
	// HookPath is the gpuguard-hook binary.
	HookPath       string
	UnifiedCgroups bool
	// Runtime is the OCI runtime beneath the shim; empty for runc.
	Runtime string

	// ScanPath is the agent's report from NVML, and Rescan has that renewed.
	// Record journals what audit mode finds.
	ScanPath string
	Rescan   func(context.Context) error
	Record   func(journal.Entry)
}

// Fence fences one pod, or one standalone container. It keeps the settings it
// was made with, so that all of a pod's containers are treated alike.
type Fence struct {
	host   HostConfig
	config config.Fence
	// owner is the sandbox or the standalone container, which asked for requested.
	owner     workload.Container
	requested []string

	mu sync.Mutex
	allocationState
	// driver is nil until the pod has needed one.
	driver *inject.Driver
	fenced []fencedGroup
}

// NewFence establishes the grant of a sandbox or a standalone container, which
// asks for the GPUs in requested. All that can be checked is checked here:
// kubelet retries a failed sandbox, but may give up on a failed container.
func NewFence(ctx context.Context, host HostConfig, settings config.Fence, first workload.Container, requested []string) (*Fence, error) {
	g := &Fence{host: host, config: settings, owner: first, requested: requested}
	if first.Role != workload.Standalone && slices.Contains(settings.ExemptNamespaces, first.Pod.Namespace) {
		g.config.Mode = config.Off
	}
	if g.config.Mode == config.Off {
		return g, nil
	}
	var err error
	if g.allocationState, err = g.readAllocation(ctx, nil); err == nil {
		err = g.ensureDriverLocked(ctx)
	}
	if err != nil && g.config.Mode == config.Audit {
		g.reportFinding(ctx, "", "the fence would refuse this pod: "+err.Error())
		g.config.Mode = config.Off
		return g, nil
	}
	return g, err
}

func (g *Fence) policyForLocked(share allocation.DeviceSet) devicefilter.Policy {
	return devicefilter.For(g.devices, share.GPUs, share.Nodes)
}
