// Package allocation works out which GPUs belong to a workload. For a pod the
// answer comes from kubelet alone: nothing that the pod says of itself counts.
package allocation

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Allocation is kubelet's record of the devices of one container and resource.
type Allocation struct {
	Container string
	Resource  string
	IDs       []string
}

// DeviceSet is what a container, or a whole pod, may use.
type DeviceSet struct {
	// GPUs is in the host's order.
	GPUs []inventory.GPU
	// Nodes are IMEX channels, and capabilities that belong to none of the GPUs.
	Nodes []inventory.DeviceNode
	MPS   MPS
}

// Empty reports whether the share has no device.
func (s DeviceSet) Empty() bool { return len(s.GPUs) == 0 && len(s.Nodes) == 0 }

func (s DeviceSet) union(other DeviceSet, host []inventory.GPU) DeviceSet {
	sum := DeviceSet{Nodes: slices.Clone(s.Nodes), MPS: cmp.Or(s.MPS, other.MPS)}
	for _, gpu := range host {
		if slices.Contains(s.GPUs, gpu) || slices.Contains(other.GPUs, gpu) {
			sum.GPUs = append(sum.GPUs, gpu)
		}
	}
	for _, node := range other.Nodes {
		if !slices.ContainsFunc(sum.Nodes, sameDevice(node)) {
			sum.Nodes = append(sum.Nodes, node)
		}
	}
	return sum
}

// Grant is a pod's GPUs. The zero value grants none, which is a valid grant.
type Grant struct {
	pod         DeviceSet
	byContainer map[string]DeviceSet
	// claimed came through DRA, of which kubelet records no container.
	claimed DeviceSet
}

// PodGPUs returns the GPUs of all the pod's containers, in the host's order.
func (g Grant) PodGPUs() []inventory.GPU { return g.pod.GPUs }

// PodDevices returns all that the pod's containers may use.
func (g Grant) PodDevices() DeviceSet { return g.pod }

// ContainerDevices returns what a container may use. A privileged one gets the pod's,
// because CI pods put the limit on the runner and dockerd in a sidecar. Of the
// pod's claims, any other gets the devices that containerd has put in its spec.
func (g Grant) ContainerDevices(name string, privileged bool, spec *specs.Spec) DeviceSet {
	if privileged {
		return g.pod
	}
	return g.byContainer[name].union(DeviceSet{
		GPUs:  presentIn(spec, g.claimed.GPUs),
		Nodes: slices.DeleteFunc(slices.Clone(g.claimed.Nodes), func(node inventory.DeviceNode) bool { return !hasNode(spec, node) }),
	}, g.pod.GPUs)
}

// ResolveGrant maps kubelet's record of a pod to the host's devices.
func ResolveGrant(record Record, host inventory.Host, resolve CDIResolver) (Grant, error) {
	g := Grant{byContainer: map[string]DeviceSet{}}
	for _, allocation := range record.Allocations {
		switch {
		case allocation.isClaim():
			share, err := resolveClaim(allocation, host, resolve)
			if err != nil {
				return Grant{}, fmt.Errorf("the DRA claim of driver %s: %w", strings.TrimPrefix(allocation.Resource, ClaimPrefix), err)
			}
			g.claimed = g.claimed.union(share, host.GPUs)
		case isGPUResource(allocation.Resource):
			share, err := resolveIDs(allocation.IDs, record.AllocateResponses[allocation.Container], host)
			if err != nil {
				return Grant{}, fmt.Errorf("%s of container %s: %w", allocation.Resource, allocation.Container, err)
			}
			g.byContainer[allocation.Container] = g.byContainer[allocation.Container].union(share, host.GPUs)
		}
	}
	g.pod = g.claimed
	for _, container := range slices.Sorted(maps.Keys(g.byContainer)) {
		g.pod = g.pod.union(g.byContainer[container], host.GPUs)
	}
	return g, nil
}

func resolveIDs(ids []string, answer AllocateResponse, host inventory.Host) (DeviceSet, error) {
	share := DeviceSet{MPS: answer.mps()}
	for _, id := range ids {
		gpu, err := findGPU(id, host.GPUs)
		if err != nil {
			return DeviceSet{}, err
		}
		share.GPUs = append(share.GPUs, gpu)
	}
	for _, id := range answer.channels() {
		node, err := host.Channel(id)
		if err != nil {
			return DeviceSet{}, err
		}
		share.Nodes = append(share.Nodes, node)
	}
	return share, nil
}

// ResolveStandaloneGrant is the grant of a container outside Kubernetes, whose creator names
// its devices: by UUID, by nvidia-smi's index, as "all", or as "imex/<channel>".
func ResolveStandaloneGrant(container string, names []string, host inventory.Host) (Grant, error) {
	whole := slices.DeleteFunc(slices.Clone(host.GPUs), inventory.GPU.IsMIG)
	var total DeviceSet
	for _, name := range names {
		var share DeviceSet
		var err error
		digits, isChannel := strings.CutPrefix(name, "imex/")
		number, notNumber := strconv.ParseUint(digits, 10, 32)
		switch {
		case name == "all":
			share.GPUs = inventory.Usable(host.GPUs)
		case notNumber != nil:
			share, err = resolveIDs([]string{name}, AllocateResponse{}, host)
		case isChannel:
			share.Nodes = make([]inventory.DeviceNode, 1)
			share.Nodes[0], err = host.Channel(uint32(number))
		case number < uint64(len(whole)):
			share.GPUs = whole[number : number+1]
		default:
			err = fmt.Errorf("the driver lists %d GPUs, and so no GPU %d", len(whole), number)
		}
		if err != nil {
			return Grant{}, err
		}
		share.GPUs = expandMIGDevices(share.GPUs, host.GPUs)
		total = total.union(share, host.GPUs)
	}
	return Grant{pod: total, byContainer: map[string]DeviceSet{container: total}}, nil
}

// expandMIGDevices puts its slices in the place of each GPU that is cut into some.
func expandMIGDevices(gpus, host []inventory.GPU) []inventory.GPU {
	return slices.DeleteFunc(inventory.Usable(host), func(candidate inventory.GPU) bool {
		return !slices.ContainsFunc(gpus, func(gpu inventory.GPU) bool {
			return gpu == candidate || !gpu.IsMIG() && gpu.Minor == candidate.Minor
		})
	})
}
