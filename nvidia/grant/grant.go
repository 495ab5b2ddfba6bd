// Package grant works out which GPUs belong to a workload. For a pod the
// answer comes from kubelet alone: nothing that the pod says of itself counts.
package grant

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Allocation is kubelet's record of the devices of one container and resource.
type Allocation struct {
	Container string
	Resource  string
	IDs       []string
}

// Grant is a pod's GPUs. The zero value grants none, which is a valid grant.
type Grant struct {
	pod         []inventory.GPU
	byContainer map[string][]inventory.GPU
}

// Pod returns the GPUs of all the pod's containers, in the host's order.
func (g Grant) Pod() []inventory.GPU { return g.pod }

// Container returns the GPUs that a container may use. A privileged one gets
// the pod's, because CI pods put the limit on the runner and dockerd in a sidecar.
func (g Grant) Container(name string, privileged bool) []inventory.GPU {
	if privileged {
		return g.pod
	}
	return g.byContainer[name]
}

// Resolve maps a pod's allocations to the host's GPUs.
func Resolve(allocations []Allocation, host []inventory.GPU) (Grant, error) {
	owners := make([][]string, len(host))
	for _, allocation := range allocations {
		if !isGPUResource(allocation.Resource) {
			continue
		}
		for _, id := range allocation.IDs {
			index, err := find(id, host)
			if err != nil {
				return Grant{}, fmt.Errorf("%s of container %s: %w", allocation.Resource, allocation.Container, err)
			}
			if !slices.Contains(owners[index], allocation.Container) {
				owners[index] = append(owners[index], allocation.Container)
			}
		}
	}
	grant := Grant{byContainer: map[string][]inventory.GPU{}}
	for index, gpu := range host {
		if len(owners[index]) > 0 {
			grant.pod = append(grant.pod, gpu)
		}
		for _, container := range owners[index] {
			grant.byContainer[container] = append(grant.byContainer[container], gpu)
		}
	}
	return grant, nil
}

// Standalone is the grant of a container outside Kubernetes, whose creator
// names its GPUs: UUIDs, or "all".
func Standalone(container string, ids []string, host []inventory.GPU) (Grant, error) {
	if slices.Equal(ids, []string{"all"}) {
		return Grant{pod: host, byContainer: map[string][]inventory.GPU{container: host}}, nil
	}
	return Resolve([]Allocation{{Container: container, Resource: "nvidia.com/gpu", IDs: ids}}, host)
}

// isGPUResource leaves out the NICs that are also offered under nvidia.com/.
func isGPUResource(resource string) bool {
	return strings.HasPrefix(resource, "nvidia.com/gpu") || strings.HasPrefix(resource, "nvidia.com/mig-")
}

func find(id string, host []inventory.GPU) (int, error) {
	// The device plugin numbers the replicas of a shared GPU "<uuid>::<n>".
	uuid, _, _ := strings.Cut(id, "::")
	if !strings.HasPrefix(uuid, "GPU-") {
		return 0, fmt.Errorf("device %q is not the UUID of a whole GPU, the only kind that gpuguard fences", id)
	}
	index := slices.IndexFunc(host, func(gpu inventory.GPU) bool { return gpu.UUID == uuid })
	if index < 0 {
		return 0, fmt.Errorf("the driver lists no %s among the %d GPUs in %s", uuid, len(host), inventory.ProcDir)
	}
	return index, nil
}
