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

const (
	// propertyCases is the number of random hosts to test.
	propertyCases = 60

	// No driver on the test machine uses these major numbers. Random hosts take their majors from the ten numbers that
	// start at firstRandomMajor.
	unrelatedMajor   = 389
	firstRandomMajor = 390

	// Random hosts take their DRM minors from the numbers above unusedDRMMinor.
	unusedDRMMinor      = 195
	firstRandomDRMMinor = 196

	// All GPUs share nvidia-modeset and nvidiactl, so the fence allows both.
	modesetMinor = 254
	controlMinor = 255
)

// CheckRandomDeviceFilters is a property test of the device filter. For random allocations on random hosts, it applies
// the filter to a cgroup, and checks that a process in a child cgroup can open exactly the expected devices. It uses
// the cgroup version of the test node.
func CheckRandomDeviceFilters(t *testing.T) {
	t.Helper()
	root := cgroup.Mountpoint
	if !cgroup.Unified() {
		root += "/devices"
	}
	for seed := range uint64(propertyCases) {
		random := rand.New(rand.NewPCG(seed, 0))
		host := randomHost(random)
		pod := cgroup.Group{
			Path:    filepath.Join(root, fmt.Sprint("property-", seed)),
			Unified: cgroup.Unified(),
		}
		require.NoError(t, os.Mkdir(pod.Path, 0o755))

		// The second round simulates kubelet giving the same pod a new allocation.
		for round := range 2 {
			record, allowed := randomRecord(random, host)
			granted, err := allocation.ResolveGrant(record, host, nil)
			require.NoError(t, err)
			require.NoError(t, devicefilter.For(host, granted.PodGPUs(), granted.PodDevices().Nodes).Apply(pod))

			child := filepath.Join(pod.Path, "container")
			require.NoError(t, os.Mkdir(child, 0o755))
			fenced, unfenced := devicesToProbe(random, host)
			want := Paths(setPathsToNumbers(slices.Concat(allowed, unfenced)))
			got := Opened(t, inCgroup(child), setPathsToNumbers(slices.Concat(fenced, unfenced)))
			require.Equal(t, want, got, "seed %d, round %d: %+v on %+v", seed, round, record, host)

			require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the cgroup to become empty", func() error {
				return os.Remove(child)
			}))
		}
		require.NoError(t, os.Remove(pod.Path))
	}
}

// inCgroup returns an Exec that runs commands in the cgroup with the given directory.
func inCgroup(dir string) node.Exec {
	return func(ctx context.Context, command ...string) (string, error) {
		const joinAndExec = `echo $$ >"$0/cgroup.procs" && exec "$@"`
		return node.Run(ctx, append([]string{"sh", "-c", joinAndExec, dir}, command...)...)
	}
}

// setPathsToNumbers sets the path of each device node to its "major:minor" number, and returns nodes. Many of the
// generated nodes have no path, but [Opened] and [Paths] identify a node by its path.
func setPathsToNumbers(nodes []inventory.DeviceNode) []inventory.DeviceNode {
	for i := range nodes {
		nodes[i].Path = deviceNumber(nodes[i])
	}
	return nodes
}

// randomHost returns a host with 1 to 8 GPUs, and random DRM nodes, MIG devices and IMEX channels.
func randomHost(random *rand.Rand) inventory.Host {
	majorOffsets := random.Perm(10)
	drmMinorOffsets := random.Perm(60)
	host := inventory.Host{CapsMajor: uint32(firstRandomMajor + majorOffsets[0])}
	if random.IntN(2) == 0 {
		host.ChannelMajor = uint32(firstRandomMajor + majorOffsets[1])
		host.Channels = 1 + random.Uint32N(64)
	}

	addDRM := func(busID string) {
		minor := uint32(firstRandomDRMMinor + drmMinorOffsets[len(host.DRM)])
		host.DRM = append(host.DRM, inventory.DRMNode{
			BusID:      busID,
			DeviceNode: inventory.DeviceNode{Major: inventory.DRMMajor, Minor: minor},
		})
	}
	if random.IntN(2) == 0 {
		addDRM("another vendor's")
	}

	for _, minor := range random.Perm(8192)[:100] {
		host.Capabilities = append(host.Capabilities, uint32(minor))
	}
	unusedCapMinors := host.Capabilities

	gpuMinors := random.Perm(inventory.LastGPUMinor + 1)
	gpuCount := 1 + random.IntN(8)
	for index, minor := range gpuMinors[:gpuCount] {
		gpu := inventory.GPU{UUID: fmt.Sprint("GPU-", index), BusID: fmt.Sprint("bus-", index), Minor: uint32(minor)}
		host.GPUs = append(host.GPUs, gpu)
		for range random.IntN(3) {
			addDRM(gpu.BusID)
		}

		// One GPU in four has MIG devices, and then it has 1 to 3.
		migCount := max(random.IntN(12)-8, 0)
		for instance := range migCount {
			migDevice := gpu
			migDevice.UUID = fmt.Sprintf("MIG-%d-%d", index, instance)
			migDevice.MIG.GPUInstance = uint32(instance)
			for i := range migDevice.MIG.Capabilities {
				migDevice.MIG.Capabilities[i] = inventory.CapabilityNode(host.CapsMajor, unusedCapMinors[0])
				unusedCapMinors = unusedCapMinors[1:]
			}
			host.GPUs = append(host.GPUs, migDevice)
		}
	}
	return host
}

// randomRecord returns a random allocation of about a third of the host's GPUs, and the device nodes that a pod with
// this allocation must be able to open.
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
		record.AllocateResponses = map[string]allocation.AllocateResponse{
			"main": {Env: map[string]string{"NVIDIA_IMEX_CHANNELS": fmt.Sprint(channel)}},
		}
		allowed = append(allowed, inventory.DeviceNode{Major: host.ChannelMajor, Minor: channel})
	}
	return record, allowed
}

// devicesToProbe returns the devices that the test tries to open: the host's devices, the first and last GPU minor, and
// some random devices. A pod may open a device in fenced only if the device is allocated to the pod. It may always open
// the devices in unfenced.
func devicesToProbe(random *rand.Rand, host inventory.Host) (fenced, unfenced []inventory.DeviceNode) {
	fenced = []inventory.DeviceNode{
		{Major: inventory.Major},
		{Major: inventory.Major, Minor: inventory.LastGPUMinor},
		{Major: inventory.Major, Minor: random.Uint32N(254)},
		{Major: inventory.DRMMajor, Minor: unusedDRMMinor},
	}
	unfenced = []inventory.DeviceNode{
		{Major: 1, Minor: 3}, // /dev/null
		{Major: inventory.Major, Minor: modesetMinor},
		{Major: inventory.Major, Minor: controlMinor},
		{Major: unrelatedMajor, Minor: random.Uint32N(254)},
	}

	for _, gpu := range host.GPUs {
		fenced = append(fenced, gpu.Nodes()...)
	}
	for _, minor := range host.Capabilities {
		fenced = append(fenced, inventory.DeviceNode{Major: host.CapsMajor, Minor: minor})
	}
	for channel := range host.Channels {
		fenced = append(fenced, inventory.DeviceNode{Major: host.ChannelMajor, Minor: channel})
	}
	for _, drm := range host.DRM {
		if slices.Contains(inventory.BusIDs(host.GPUs), drm.BusID) {
			fenced = append(fenced, drm.DeviceNode)
		} else {
			unfenced = append(unfenced, drm.DeviceNode)
		}
	}
	return fenced, unfenced
}
