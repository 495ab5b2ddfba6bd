// Package nvidia is the fence: it ties a workload's grant to the edits of its
// specs and to the rules on its cgroup.
package nvidia

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/fence"
	"github.com/gpuguard/gpuguard/nvidia/grant"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Host is where a [Guard] gets its facts.
type Host struct {
	// GPUDir is [inventory.ProcDir] on a real host.
	GPUDir  string
	Kubelet grant.Kubelet
	// HookPath is the gpuguard-hook binary.
	HookPath       string
	UnifiedCgroups bool
}

// Guard fences one pod, or one standalone container. It keeps the settings it
// was made with, so that all of a pod's containers are treated alike.
type Guard struct {
	host     Host
	settings config.Fence
	pod      workload.Pod

	mu    sync.Mutex
	gpus  []inventory.GPU
	grant grant.Grant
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
	g.gpus, g.grant, err = g.establish(ctx, first, requested)
	if err == nil && len(g.grant.Pod()) > 0 {
		err = g.checkDriver(ctx)
	}
	if err != nil && g.settings.Mode == config.Audit {
		log.G(ctx).WithError(err).Warn("audit: the fence would refuse this pod")
		g.settings.Mode = config.Off
		return g, nil
	}
	return g, err
}

func (g *Guard) establish(ctx context.Context, c workload.Container, requested []string) ([]inventory.GPU, grant.Grant, error) {
	gpus, err := inventory.Read(g.host.GPUDir)
	var granted grant.Grant
	switch {
	case err != nil:
	case c.Role == workload.Standalone:
		granted, err = grant.Standalone(c.Name, requested, gpus)
	default:
		var allocations []grant.Allocation
		if allocations, err = g.host.Kubelet.Allocations(ctx, g.pod); err == nil {
			granted, err = grant.Resolve(allocations, gpus)
		}
	}
	if err != nil {
		err = fmt.Errorf("cannot tell which GPUs belong to %s: %w", g.pod, err)
	}
	return gpus, granted, err
}

func (g *Guard) checkDriver(ctx context.Context) error {
	if _, err := os.Stat(g.host.HookPath); err != nil {
		return fmt.Errorf("gpuguard-hook must be installed beside the shim: %w", err)
	}
	driver, err := inject.LoadDriver(g.settings.CDISpecDirs)
	if err != nil {
		return err
	}
	if !driver.Found() {
		log.G(ctx).Warnf("no CDI spec of kind nvidia.com/gpu in %q: adding device nodes but no driver files", g.settings.CDISpecDirs)
	}
	return driver.Check(g.grant.Pod())
}

// refresh follows kubelet, which allocates again if it has lost its record.
// The caller holds mu.
func (g *Guard) refresh(ctx context.Context, c workload.Container) error {
	gpus, granted, err := g.establish(ctx, c, nil)
	// A pod's GPUs never go back while it runs, but the file can be lost.
	if err == nil && len(granted.Pod()) == 0 && len(g.grant.Pod()) > 0 {
		err = errors.New("kubelet's record no longer lists the pod's GPUs")
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("keeping the pod's earlier grant")
		return nil
	}
	g.gpus, g.grant = gpus, granted
	// On v1 a new cgroup copies its parent's rules, so they must be right first.
	if g.podGroup != nil && !g.policy.Equal(fence.Granting(g.grant.Pod())) {
		return g.fencePod(*g.podGroup)
	}
	return nil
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
		return fence.Granting(g.grant.Pod()).Apply(*group)
	}
	// A v2 program stays. systemd resets the v1 rules of a slice without children.
	if g.podGroup != nil && parent.Unified {
		return nil
	}
	return g.fencePod(parent)
}

func (g *Guard) fencePod(group cgroup.Group) error {
	policy := fence.Granting(g.grant.Pod())
	if err := policy.Apply(group); err != nil {
		return err
	}
	g.podGroup, g.policy = &group, policy
	return nil
}
