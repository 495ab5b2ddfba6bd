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

// Share is what a container, or a whole pod, may use.
type Share struct {
	// GPUs is in the host's order.
	GPUs []inventory.GPU
	// Nodes are IMEX channels, and capabilities that belong to none of the GPUs.
	Nodes []inventory.Node
	MPS   MPS
}

// Empty reports whether the share has no device.
func (s Share) Empty() bool { return len(s.GPUs) == 0 && len(s.Nodes) == 0 }

func (s Share) plus(other Share, host []inventory.GPU) Share {
	sum := Share{Nodes: slices.Clone(s.Nodes), MPS: cmp.Or(s.MPS, other.MPS)}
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
	pod         Share
	byContainer map[string]Share
	// claimed came through DRA, of which kubelet records no container.
	claimed Share
}

// Pod returns the GPUs of all the pod's containers, in the host's order.
func (g Grant) Pod() []inventory.GPU { return g.pod.GPUs }

// PodShare returns all that the pod's containers may use.
func (g Grant) PodShare() Share { return g.pod }

// Share returns what a container may use. A privileged one gets the pod's,
// because CI pods put the limit on the runner and dockerd in a sidecar. Of the
// pod's claims, any other gets the devices that containerd has put in its spec.
func (g Grant) Share(name string, privileged bool, spec *specs.Spec) Share {
	if privileged {
		return g.pod
	}
	return g.byContainer[name].plus(Share{
		GPUs:  presentIn(spec, g.claimed.GPUs),
		Nodes: slices.DeleteFunc(slices.Clone(g.claimed.Nodes), func(node inventory.Node) bool { return !hasNode(spec, node) }),
	}, g.pod.GPUs)
}

// Establish maps kubelet's record of a pod to the host's devices.
func Establish(record Record, host inventory.Host, resolve CDIResolver) (Grant, error) {
	g := Grant{byContainer: map[string]Share{}}
	for _, allocation := range record.Allocations {
		switch {
		case allocation.isClaim():
			share, err := resolveClaim(allocation, host, resolve)
			if err != nil {
				return Grant{}, fmt.Errorf("the DRA claim of driver %s: %w", strings.TrimPrefix(allocation.Resource, ClaimPrefix), err)
			}
			g.claimed = g.claimed.plus(share, host.GPUs)
		case isGPUResource(allocation.Resource):
			share, err := resolveIDs(allocation.IDs, record.Answers[allocation.Container], host)
			if err != nil {
				return Grant{}, fmt.Errorf("%s of container %s: %w", allocation.Resource, allocation.Container, err)
			}
			g.byContainer[allocation.Container] = g.byContainer[allocation.Container].plus(share, host.GPUs)
		}
	}
	g.pod = g.claimed
	for _, container := range slices.Sorted(maps.Keys(g.byContainer)) {
		g.pod = g.pod.plus(g.byContainer[container], host.GPUs)
	}
	return g, nil
}

func resolveIDs(ids []string, answer Answer, host inventory.Host) (Share, error) {
	share := Share{MPS: answer.mps()}
	for _, id := range ids {
		gpu, err := find(id, host.GPUs)
		if err != nil {
			return Share{}, err
		}
		share.GPUs = append(share.GPUs, gpu)
	}
	for _, id := range answer.channels() {
		node, err := host.Channel(id)
		if err != nil {
			return Share{}, err
		}
		share.Nodes = append(share.Nodes, node)
	}
	return share, nil
}

// Requested is the grant of a container outside Kubernetes, whose creator names
// its devices: by UUID, by nvidia-smi's index, as "all", or as "imex/<channel>".
func Requested(container string, names []string, host inventory.Host) (Grant, error) {
	whole := slices.DeleteFunc(slices.Clone(host.GPUs), inventory.GPU.IsSlice)
	var total Share
	for _, name := range names {
		var share Share
		var err error
		digits, isChannel := strings.CutPrefix(name, "imex/")
		number, notNumber := strconv.ParseUint(digits, 10, 32)
		switch {
		case name == "all":
			share.GPUs = inventory.Usable(host.GPUs)
		case notNumber != nil:
			share, err = resolveIDs([]string{name}, Answer{}, host)
		case isChannel:
			share.Nodes = make([]inventory.Node, 1)
			share.Nodes[0], err = host.Channel(uint32(number))
		case number < uint64(len(whole)):
			share.GPUs = whole[number : number+1]
		default:
			err = fmt.Errorf("the driver lists %d GPUs, and so no GPU %d", len(whole), number)
		}
		if err != nil {
			return Grant{}, err
		}
		share.GPUs = withSlices(share.GPUs, host.GPUs)
		total = total.plus(share, host.GPUs)
	}
	return Grant{pod: total, byContainer: map[string]Share{container: total}}, nil
}

// withSlices puts its slices in the place of each GPU that is cut into some.
func withSlices(gpus, host []inventory.GPU) []inventory.GPU {
	return slices.DeleteFunc(inventory.Usable(host), func(candidate inventory.GPU) bool {
		return !slices.ContainsFunc(gpus, func(gpu inventory.GPU) bool {
			return gpu == candidate || !gpu.IsSlice() && gpu.Minor == candidate.Minor
		})
	})
}
