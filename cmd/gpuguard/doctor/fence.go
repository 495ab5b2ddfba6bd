package doctor

import (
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

// checkFence tests that the kernel denies a real process access to GPUs that it was not granted:
// first in a test cgroup that the doctor fences, and then in the cgroup of each running pod.
func (n *nodeState) checkFence(ctx context.Context) Finding {
	if err := testFenceInNewCgroup(ctx); err != nil {
		return newFinding(Fail, "%v", err).
			withFix("use a kernel with CONFIG_CGROUP_BPF (v2) or CONFIG_CGROUP_DEVICE (v1), " +
				"and let root use bpf(2) and mknod(2)")
	}
	if n.config.Fence.Mode != config.Enforce {
		return newFinding(OK, "the kernel refuses a foreign GPU; in audit mode no pod is fenced")
	}
	if n.usageErr != nil {
		return newFinding(Skip, "the kernel refuses a foreign GPU, but the pods are not known")
	}

	var unfenced, untested []string
	fencedCount := 0
	for _, pod := range n.usage.Pods {
		if !pod.Guarded || n.isExempt(pod) {
			continue
		}
		reachable, err := n.canReachForeignGPU(ctx, pod)
		switch {
		case errors.Is(err, os.ErrNotExist):
			// The pod has ended since the pods were listed.
		case err != nil:
			untested = append(untested, fmt.Sprintf("%s (%v)", pod, err))
		case reachable:
			unfenced = append(unfenced, pod.String())
		default:
			fencedCount++
		}
	}

	if len(unfenced) > 0 {
		return newFinding(Fail, "these pods can reach GPUs that are not theirs: %s", joinFirstFew(unfenced)).
			withFix("delete the pods, so that they are created again: a pod keeps the fence.mode that it started with")
	}
	if len(untested) > 0 {
		return newFinding(Warn, "cannot test the fence of %s", joinFirstFew(untested)).withFix("run the doctor again")
	}
	return newFinding(OK, "the kernel refuses a foreign GPU, in a test cgroup and in each running pod (%d)", fencedCount)
}

// isExempt reports whether the pod's namespace is in fence.exempt_namespaces.
func (n *nodeState) isExempt(pod usage.PodAllocation) bool {
	return slices.Contains(n.config.Fence.ExemptNamespaces, pod.Namespace)
}

// testFenceInNewCgroup grants one GPU to a new cgroup. It returns an error unless a process
// in the cgroup can access that GPU and cannot access a second GPU.
func testFenceInNewCgroup(ctx context.Context) error {
	const (
		grantedMinor = 0
		foreignMinor = 1
	)
	policy := devicefilter.For(inventory.Host{}, []inventory.GPU{{Minor: grantedMinor}}, nil)
	accessible, err := runProbe(ctx, cgroup.DeviceRoot(), policy.Apply, []uint32{grantedMinor, foreignMinor})
	if err != nil {
		return err
	}
	if !slices.Equal(accessible, []uint32{grantedMinor}) {
		return fmt.Errorf("a process that was granted GPU %d reached %v", grantedMinor, accessible)
	}
	return nil
}

// canReachForeignGPU reports whether a process in the pod's cgroup can access a GPU that is not allocated to the pod.
func (n *nodeState) canReachForeignGPU(ctx context.Context, pod usage.PodAllocation) (bool, error) {
	if pod.InspectErr != nil {
		return false, pod.InspectErr
	}
	group, err := cgroup.Of(pod.PID)
	if err != nil {
		return false, err
	}
	if podGroup, found := group.PodParent(pod.UID); found {
		group = podGroup
	}
	noPolicy := func(cgroup.Group) error { return nil }
	accessible, err := runProbe(ctx, group, noPolicy, n.foreignMinors(pod))
	return len(accessible) > 0, err
}

// foreignMinors returns device minor numbers that the pod's fence must deny.
func (n *nodeState) foreignMinors(pod usage.PodAllocation) []uint32 {
	// The fence also denies minor numbers that no GPU has yet. Such a number gives the
	// probe something to test on a node with only one GPU.
	minors := []uint32{inventory.LastGPUMinor}
	if len(pod.Devices.GPUs) == 0 {
		// The shim keeps a pod's GPUs after kubelet has removed the pod from its files.
		// So even if the files list no GPU for the pod, any of the host's GPUs may be its own.
		return minors
	}
	for _, gpu := range n.usage.Host.GPUs {
		isAllocated := slices.ContainsFunc(pod.Devices.GPUs, func(allocated inventory.GPU) bool {
			return allocated.Minor == gpu.Minor
		})
		if !isAllocated {
			minors = append(minors, gpu.Minor)
		}
	}
	return slices.Compact(minors)
}
