package fencetest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const propertyCases = 60

// KernelAgreesWithTheGrant fences cgroups for random grants on random hosts, and
// has a process below each try the devices. It runs on the node's cgroup version.
func KernelAgreesWithTheGrant(t *testing.T) {
	t.Helper()
	root := cgroup.Mountpoint
	if !cgroup.Unified() {
		root += "/devices"
	}
	for seed := range uint64(propertyCases) {
		random := rand.New(rand.NewPCG(seed, 0))
		host := randomHost(random)
		pod := cgroup.Group{Path: filepath.Join(root, fmt.Sprint("property-", seed)), Unified: cgroup.Unified()}
		require.NoError(t, os.Mkdir(pod.Path, 0o755))
		// The second round is kubelet allocating again.
		for round := range 2 {
			record, allowed := randomRecord(random, host)
			granted, err := allocation.ResolveGrant(record, host, nil)
			require.NoError(t, err)
			require.NoError(t, devicefilter.For(host, granted.PodGPUs(), granted.PodDevices().Nodes).Apply(pod))

			child := filepath.Join(pod.Path, "container")
			require.NoError(t, os.Mkdir(child, 0o755))
			in := func(ctx context.Context, command ...string) (string, error) {
				return node.Run(ctx, append([]string{"sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, child}, command...)...)
			}
			guarded, unguarded := probes(random, host)
			require.Equal(t, Paths(byNumber(slices.Concat(allowed, unguarded))), Opened(t, in, byNumber(slices.Concat(guarded, unguarded))),
				"seed %d, round %d: %+v on %+v", seed, round, record, host)
			require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the cgroup to empty", func() error { return os.Remove(child) }))
		}
		require.NoError(t, os.Remove(pod.Path))
	}
}

func byNumber(nodes []inventory.DeviceNode) []inventory.DeviceNode {
	for i := range nodes {
		nodes[i].Path = number(nodes[i])
	}
	return nodes
}

// randomHost uses majors that no driver of the machine has.
func randomHost(random *rand.Rand) inventory.Host {
	majors, drmMinors := random.Perm(10), random.Perm(60)
	host := inventory.Host{CapsMajor: uint32(390 + majors[0])}
	if random.IntN(2) == 0 {
		host.ChannelMajor, host.Channels = uint32(390+majors[1]), 1+random.Uint32N(64)
	}
	addDRM := func(busID string) {
		host.DRM = append(host.DRM, inventory.DRMNode{BusID: busID, DeviceNode: inventory.DeviceNode{Major: inventory.DRMMajor, Minor: uint32(196 + drmMinors[len(host.DRM)])}})
	}
	if random.IntN(2) == 0 {
		addDRM("another vendor's")
	}
	for _, minor := range random.Perm(8192)[:100] {
		host.Capabilities = append(host.Capabilities, uint32(minor))
	}
	capMinors := host.Capabilities
	for index, minor := range random.Perm(inventory.LastGPUMinor + 1)[:1+random.IntN(8)] {
		gpu := inventory.GPU{UUID: fmt.Sprint("GPU-", index), BusID: fmt.Sprint("bus-", index), Minor: uint32(minor)}
		host.GPUs = append(host.GPUs, gpu)
		for range random.IntN(3) {
			addDRM(gpu.BusID)
		}
		for gi := range max(random.IntN(12)-8, 0) {
			gpu.UUID, gpu.MIG.GPUInstance = fmt.Sprintf("MIG-%d-%d", index, gi), uint32(gi)
			for i := range gpu.MIG.Capabilities {
				gpu.MIG.Capabilities[i], capMinors = inventory.CapabilityNode(host.CapsMajor, capMinors[0]), capMinors[1:]
			}
			host.GPUs = append(host.GPUs, gpu)
		}
	}
	return host
}

// randomRecord returns an allocation, and the nodes that it should open.
func randomRecord(random *rand.Rand, host inventory.Host) (record allocation.Record, allowed []inventory.DeviceNode) {
	allocated := allocation.Allocation{Container: "main", Resource: node.GPUResource}
	for _, gpu := range host.GPUs {
		if random.IntN(3) > 0 {
			continue
		}
		allocated.IDs = append(allocated.IDs, gpu.UUID)
		allowed = append(allowed, gpu.Nodes()...)
		for _, drm := range host.DRM {
			if drm.BusID == gpu.BusID {
				allowed = append(allowed, drm.DeviceNode)
			}
		}
	}
	record.Allocations = []allocation.Allocation{allocated}
	if host.Channels > 0 && random.IntN(2) == 0 {
		channel := random.Uint32N(host.Channels)
		record.AllocateResponses = map[string]allocation.AllocateResponse{"main": {Env: map[string]string{"NVIDIA_IMEX_CHANNELS": fmt.Sprint(channel)}}}
		allowed = append(allowed, inventory.DeviceNode{Major: host.ChannelMajor, Minor: channel})
	}
	return record, allowed
}

// probes returns the host's devices, the ends of each range, and some of chance.
func probes(random *rand.Rand, host inventory.Host) (guarded, unguarded []inventory.DeviceNode) {
	guarded = []inventory.DeviceNode{
		{Major: inventory.Major},
		{Major: inventory.Major, Minor: inventory.LastGPUMinor},
		{Major: inventory.Major, Minor: random.Uint32N(254)},
		{Major: inventory.DRMMajor, Minor: 195},
	}
	unguarded = []inventory.DeviceNode{{Major: 1, Minor: 3}, {Major: inventory.Major, Minor: 254}, {Major: inventory.Major, Minor: 255}, {Major: 389, Minor: random.Uint32N(254)}}
	for _, gpu := range host.GPUs {
		guarded = append(guarded, gpu.Nodes()...)
	}
	for _, minor := range host.Capabilities {
		guarded = append(guarded, inventory.DeviceNode{Major: host.CapsMajor, Minor: minor})
	}
	for channel := range host.Channels {
		guarded = append(guarded, inventory.DeviceNode{Major: host.ChannelMajor, Minor: channel})
	}
	for _, drm := range host.DRM {
		if slices.Contains(inventory.BusIDs(host.GPUs), drm.BusID) {
			guarded = append(guarded, drm.DeviceNode)
		} else {
			unguarded = append(unguarded, drm.DeviceNode)
		}
	}
	return guarded, unguarded
}
