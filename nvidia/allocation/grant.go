// Package allocation determines which GPUs belong to a workload. For a pod, only kubelet's
// records are used. The pod's own environment variables, mounts and annotations grant nothing.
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

// DeviceSet is the devices that a container, or a whole pod, may use.
type DeviceSet struct {
	// GPUs has whole GPUs and MIG devices, in the same order as the host's list.
	GPUs []inventory.GPU
	// Nodes has IMEX channels, and capability nodes that belong to none of the GPUs.
	Nodes []inventory.DeviceNode
	MPS   MPS
}

// Empty reports whether the set has no devices.
func (s DeviceSet) Empty() bool { return len(s.GPUs) == 0 && len(s.Nodes) == 0 }

// union returns the devices that are in either set. allGPUs must contain the GPUs of both sets, and
// gives the order of the GPUs in the result. If both sets have MPS directories, s takes precedence.
func (s DeviceSet) union(other DeviceSet, allGPUs []inventory.GPU) DeviceSet {
	result := DeviceSet{Nodes: slices.Clone(s.Nodes), MPS: cmp.Or(s.MPS, other.MPS)}
	for _, gpu := range allGPUs {
		if slices.Contains(s.GPUs, gpu) || slices.Contains(other.GPUs, gpu) {
			result.GPUs = append(result.GPUs, gpu)
		}
	}
	for _, node := range other.Nodes {
		if !containsDevice(result.Nodes, node) {
			result.Nodes = append(result.Nodes, node)
		}
	}
	return result
}

// Grant is the devices that a pod and each of its containers may use. The zero value
// is a valid grant of no devices.
type Grant struct {
	pod         DeviceSet
	byContainer map[string]DeviceSet
	// claimed has the devices of the pod's DRA claims. Kubelet does not record which container uses a claim.
	claimed DeviceSet
}

// PodGPUs returns the GPUs of all the pod's containers, in the same order as the host's list.
func (g Grant) PodGPUs() []inventory.GPU { return g.pod.GPUs }

// PodDevices returns the devices of all the pod's containers.
func (g Grant) PodDevices() DeviceSet { return g.pod }

// ContainerDevices returns the devices that a container may use.
//
// A privileged container gets all the pod's devices, because CI pods put the GPU limit on the runner
// container and run dockerd in a sidecar. Any other container gets its own allocation, and the devices
// of the pod's DRA claims that containerd has put in the container's spec.
func (g Grant) ContainerDevices(name string, privileged bool, spec *specs.Spec) DeviceSet {
	if privileged {
		return g.pod
	}
	claimed := DeviceSet{GPUs: gpusInSpec(spec, g.claimed.GPUs)}
	for _, node := range g.claimed.Nodes {
		if specHasNode(spec, node) {
			claimed.Nodes = append(claimed.Nodes, node)
		}
	}
	return g.byContainer[name].union(claimed, g.pod.GPUs)
}

// ResolveGrant maps kubelet's record of a pod to the host's devices.
func ResolveGrant(record Record, host inventory.Host, resolve CDIResolver) (Grant, error) {
	g := Grant{byContainer: map[string]DeviceSet{}}
	for _, allocation := range record.Allocations {
		switch {
		case allocation.isClaim():
			devices, err := resolveClaim(allocation, host, resolve)
			if err != nil {
				driver := strings.TrimPrefix(allocation.Resource, ClaimPrefix)
				return Grant{}, fmt.Errorf("the DRA claim of driver %s: %w", driver, err)
			}
			g.claimed = g.claimed.union(devices, host.GPUs)
		case isGPUResource(allocation.Resource):
			devices, err := resolveIDs(allocation.IDs, record.AllocateResponses[allocation.Container], host)
			if err != nil {
				return Grant{}, fmt.Errorf("%s of container %s: %w", allocation.Resource, allocation.Container, err)
			}
			g.byContainer[allocation.Container] = g.byContainer[allocation.Container].union(devices, host.GPUs)
		}
	}

	g.pod = g.claimed
	for _, container := range slices.Sorted(maps.Keys(g.byContainer)) {
		g.pod = g.pod.union(g.byContainer[container], host.GPUs)
	}
	return g, nil
}

// resolveIDs returns the GPUs that have the given device plugin IDs, together with the IMEX channels
// and MPS directories in the plugin's response.
func resolveIDs(ids []string, response AllocateResponse, host inventory.Host) (DeviceSet, error) {
	devices := DeviceSet{MPS: response.mps()}
	for _, id := range ids {
		gpu, err := findGPU(id, host.GPUs)
		if err != nil {
			return DeviceSet{}, err
		}
		devices.GPUs = append(devices.GPUs, gpu)
	}
	for _, id := range response.channels() {
		node, err := host.Channel(id)
		if err != nil {
			return DeviceSet{}, err
		}
		devices.Nodes = append(devices.Nodes, node)
	}
	return devices, nil
}

// ResolveStandaloneGrant returns the grant of a container outside Kubernetes. The container's
// creator names each device by UUID, by nvidia-smi's index, as "all", or as "imex/<channel>".
func ResolveStandaloneGrant(container string, names []string, host inventory.Host) (Grant, error) {
	var total DeviceSet
	for _, name := range names {
		devices, err := resolveName(name, host)
		if err != nil {
			return Grant{}, err
		}
		devices.GPUs = expandMIGDevices(devices.GPUs, host.GPUs)
		total = total.union(devices, host.GPUs)
	}
	return Grant{pod: total, byContainer: map[string]DeviceSet{container: total}}, nil
}

// resolveName returns the devices for one of the names that [ResolveStandaloneGrant] accepts.
func resolveName(name string, host inventory.Host) (DeviceSet, error) {
	if name == "all" {
		return DeviceSet{GPUs: inventory.Usable(host.GPUs)}, nil
	}

	digits, isChannel := strings.CutPrefix(name, "imex/")
	number, err := strconv.ParseUint(digits, 10, 32)
	if err != nil {
		// The name is neither an index nor a channel, so it must be a device ID.
		return resolveIDs([]string{name}, AllocateResponse{}, host)
	}
	if isChannel {
		node, err := host.Channel(uint32(number))
		if err != nil {
			return DeviceSet{}, err
		}
		return DeviceSet{Nodes: []inventory.DeviceNode{node}}, nil
	}

	wholeGPUs := slices.DeleteFunc(slices.Clone(host.GPUs), inventory.GPU.IsMIG)
	if number >= uint64(len(wholeGPUs)) {
		return DeviceSet{}, fmt.Errorf("the driver lists %d GPUs, and so no GPU %d", len(wholeGPUs), number)
	}
	return DeviceSet{GPUs: []inventory.GPU{wholeGPUs[number]}}, nil
}

// expandMIGDevices returns gpus, with each GPU that has MIG devices replaced by its MIG devices.
func expandMIGDevices(gpus, host []inventory.GPU) (expanded []inventory.GPU) {
	for _, candidate := range inventory.Usable(host) {
		isParent := func(gpu inventory.GPU) bool { return !gpu.IsMIG() && gpu.Minor == candidate.Minor }
		if slices.Contains(gpus, candidate) || slices.ContainsFunc(gpus, isParent) {
			expanded = append(expanded, candidate)
		}
	}
	return expanded
}
