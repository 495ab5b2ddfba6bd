package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/usage"
)

// checkFence has the kernel judge a real process: under a fence of the doctor's, and under each running pod's.
func (p *nodeState) checkFence(ctx context.Context) Finding {
	if err := testFenceInNewCgroup(ctx); err != nil {
		return newFinding(Fail, "%v", err).withFix("use a kernel with CONFIG_CGROUP_BPF (v2) or CONFIG_CGROUP_DEVICE (v1), and let root use bpf(2) and mknod(2)")
	}
	if p.config.Fence.Mode != config.Enforce {
		return newFinding(OK, "the kernel refuses a foreign GPU; in audit mode no pod is fenced")
	}
	if p.usageErr != nil {
		return newFinding(Skip, "the kernel refuses a foreign GPU, but the pods are not known")
	}
	var open, untried []string
	tried := 0
	for _, pod := range p.usage.Pods {
		if !pod.Guarded || slices.Contains(p.config.Fence.ExemptNamespaces, pod.Namespace) {
			continue
		}
		leaks, err := p.canReachForeignGPU(ctx, pod)
		switch {
		// The pod has ended meanwhile.
		case errors.Is(err, os.ErrNotExist):
		case err != nil:
			untried = append(untried, fmt.Sprintf("%s (%v)", pod, err))
		case leaks:
			open = append(open, pod.String())
		default:
			tried++
		}
	}
	if len(open) > 0 {
		return newFinding(Fail, "these pods can reach GPUs that are not theirs: %s", joinFirstFew(open)).
			withFix("delete them, so that they start anew: a pod keeps the fence.mode that it began with")
	}
	if len(untried) > 0 {
		return newFinding(Warn, "cannot try the fence of %s", joinFirstFew(untried)).withFix("run this again")
	}
	return newFinding(OK, "the kernel refuses a foreign GPU, in a test cgroup and in each running pod (%d)", tried)
}

func testFenceInNewCgroup(ctx context.Context) error {
	const own, foreign = 0, 1
	policy := devicefilter.For(inventory.Host{}, []inventory.GPU{{Minor: own}}, nil)
	reached, err := probe(ctx, cgroup.DeviceRoot(), policy.Apply, []uint32{own, foreign})
	if err == nil && !slices.Equal(reached, []uint32{own}) {
		err = fmt.Errorf("a process that was granted GPU %d reached %v", own, reached)
	}
	return err
}

func (p *nodeState) canReachForeignGPU(ctx context.Context, pod usage.PodAllocation) (bool, error) {
	group, err := cgroup.Of(pod.PID)
	if err := cmp.Or(pod.InspectErr, err); err != nil {
		return false, err
	}
	if parent, ofPod := group.PodParent(pod.UID); ofPod {
		group = parent
	}
	// A minor that no GPU has yet is denied too, so a node with one GPU has something to try.
	foreign := []uint32{inventory.LastGPUMinor}
	for _, gpu := range p.usage.Host.GPUs {
		// A shim keeps its grant when kubelet has forgotten the pod, so an empty share proves nothing.
		if len(pod.Devices.GPUs) > 0 && !slices.ContainsFunc(pod.Devices.GPUs, func(own inventory.GPU) bool { return own.Minor == gpu.Minor }) {
			foreign = append(foreign, gpu.Minor)
		}
	}
	reached, err := probe(ctx, group, func(cgroup.Group) error { return nil }, slices.Compact(foreign))
	return len(reached) > 0, err
}
