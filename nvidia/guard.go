// Package nvidia is the fence: it ties a workload's grant to the edits of its
// specs and to the rules on its cgroup.
package nvidia

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/fence"
	"github.com/gpuguard/gpuguard/nvidia/grant"
	"github.com/gpuguard/gpuguard/nvidia/inject"
)

// Host is where a [Guard] gets its facts.
type Host struct {
	// GPUDir is inventory.ProcDir on a real host.
	GPUDir  string
	Kubelet grant.Kubelet
	// HookPath is the gpuguard-hook binary.
	HookPath       string
	UnifiedCgroups bool
	// Runtime is the OCI runtime beneath the shim; empty for runc.
	Runtime string

	// ScanPath is the agent's report from NVML, and Rescan has that renewed.
	// Record journals what audit mode finds. A host may leave them out.
	ScanPath string
	Rescan   func(context.Context) error
	Record   func(journal.Entry)
}

// Guard fences one pod, or one standalone container. It keeps the settings it
// was made with, so that all of a pod's containers are treated alike.
type Guard struct {
	host     Host
	settings config.Fence
	pod      workload.Pod

	mu sync.Mutex
	holding
	// driver is nil until the pod has needed one.
	driver *inject.Driver
	// podGroup is known once the pod's cgroup is fenced, with policy.
	podGroup *cgroup.Group
	policy   fence.Policy
}

// NewGuard establishes the grant of a sandbox or a standalone container, which
// asks for the GPUs in requested. All that can be checked is checked here:
// kubelet retries a failed sandbox, but may give up on a failed container.
func NewGuard(ctx context.Context, host Host, settings config.Fence, first workload.Container, requested []string) (*Guard, error) {
	g := &Guard{host: host, settings: settings, pod: first.Pod}
	if first.Role != workload.Standalone && slices.Contains(settings.ExemptNamespaces, first.Pod.Namespace) {
		g.settings.Mode = config.Off
	}
	if g.settings.Mode == config.Off {
		return g, nil
	}
	var err error
	if g.holding, err = g.establish(ctx, first, requested, nil); err == nil {
		err = g.findDriver(ctx)
	}
	if err != nil && g.settings.Mode == config.Audit {
		g.report(ctx, "", "the fence would refuse this pod: "+err.Error())
		g.settings.Mode = config.Off
		return g, nil
	}
	return g, err
}

func (g *Guard) policyFor(share grant.Share) fence.Policy {
	return fence.For(g.devices, share.GPUs, share.Nodes)
}

// enforce fences the pod of the container with the given cgroup, if that is known.
func (g *Guard) enforce(group *cgroup.Group) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.settings.Mode != config.Enforce:
		return nil
	case group == nil && g.podGroup != nil:
		return nil
	case group == nil:
		return errors.New("the container has no cgroup to fence before it starts")
	}
	parent, ofPod := group.PodParent(g.pod.UID)
	if !ofPod {
		// The parent is shared with other workloads.
		if err := fence.Pin(*group); err != nil {
			return err
		}
		return g.policyFor(g.grant.PodShare()).Apply(*group)
	}
	// A v2 program stays. systemd resets the v1 rules of a slice without children.
	if g.podGroup != nil && parent.Unified {
		return nil
	}
	return g.fencePod(parent)
}

func (g *Guard) fencePod(group cgroup.Group) error {
	policy := g.policyFor(g.grant.PodShare())
	if err := policy.Apply(group); err != nil {
		return err
	}
	g.podGroup, g.policy = &group, policy
	return nil
}
