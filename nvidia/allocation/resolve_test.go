package allocation

import (
	"errors"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	capsMajor    = 400
	channelMajor = 401
)

// migDeviceOf returns a MIG device on the given GPU.
func migDeviceOf(parent inventory.GPU, uuid string, gpuInstance uint32) inventory.GPU {
	device := parent
	device.UUID = uuid
	device.MIG = inventory.MIGDevice{
		GPUInstance: gpuInstance,
		Capabilities: [2]inventory.DeviceNode{
			inventory.CapabilityNode(capsMajor, 10*gpuInstance),
			inventory.CapabilityNode(capsMajor, 10*gpuInstance+1),
		},
	}
	return device
}

// migHost has one GPU with two MIG devices, and one GPU without any.
var (
	parentGPU = inventory.GPU{UUID: "GPU-a", Minor: 1}
	mig1      = migDeviceOf(parentGPU, "MIG-1", 1)
	mig2      = migDeviceOf(parentGPU, "MIG-2", 2)
	wholeGPU  = inventory.GPU{UUID: "GPU-b", Minor: 0}
	migHost   = inventory.Host{
		GPUs:         []inventory.GPU{parentGPU, mig1, mig2, wholeGPU},
		CapsMajor:    capsMajor,
		ChannelMajor: channelMajor,
		Channels:     4,
	}
)

func TestFindGPUAcceptsEachFormOfID(t *testing.T) {
	for id, want := range map[string]inventory.GPU{
		"MIG-2":             mig2,
		"MIG-1::3":          mig1,
		"nvidia0":           wholeGPU,
		"nvidia0/vgpu7":     wholeGPU,
		"nvidia1/gi2":       mig2,
		"nvidia1/gi1/vgpu0": mig1,
	} {
		got, err := findGPU(id, migHost.GPUs)
		require.NoError(t, err)
		assert.Equal(t, want, got, id)
	}
}

func TestResolveStandaloneGrant(t *testing.T) {
	for name, want := range map[string][]inventory.GPU{
		"all":    {mig1, mig2, wholeGPU},
		"1":      {wholeGPU},
		"GPU-a":  {mig1, mig2},
		"MIG-2":  {mig2},
		"imex/3": nil,
	} {
		grant, err := ResolveStandaloneGrant("main", []string{name}, migHost)
		require.NoError(t, err)
		assert.Equal(t, want, gpusOf(grant, "main", false), name)
		assert.Equal(t, want == nil, len(grant.PodDevices().Nodes) == 1, name)
	}
	for name, wantErr := range map[string]string{
		"2":      "no GPU 2",
		"imex/4": "IMEX channel 4 does not exist",
		"imex/":  "is neither",
		"-1":     "is neither",
	} {
		_, err := ResolveStandaloneGrant("main", []string{"0", name}, migHost)
		require.ErrorContains(t, err, wantErr)
	}
}

func TestAllocateResponseDecodesChannelsAndMPS(t *testing.T) {
	encoded, err := proto.Marshal(&pluginapi.ContainerAllocateResponse{
		Envs:        map[string]string{"NVIDIA_IMEX_CHANNELS": "0, 3", mpsVariable: "/mps/pipe"},
		Devices:     []*pluginapi.DeviceSpec{{HostPath: "/dev/nvidiactl"}},
		Annotations: map[string]string{"cdi.k8s.io/x": "a/gpu=GPU-a,a/imex-channel=1"},
		CdiDevices:  []*pluginapi.CDIDevice{{Name: "a/imex-channel=2"}},
		Mounts: []*pluginapi.Mount{
			{ContainerPath: "/mps/pipe", HostPath: "/run/pipe", ReadOnly: true},
			{ContainerPath: "/dev/shm", HostPath: "/run/shm"},
			{ContainerPath: "/var/run/nvidia-container-devices/imex/3", HostPath: "/dev/null"},
		},
	})
	require.NoError(t, err)
	var response AllocateResponse
	require.NoError(t, response.merge(encoded))
	assert.Equal(t, []uint32{0, 1, 2, 3}, response.channels())
	assert.Equal(t, MPS{PipeDir: "/run/pipe", SharedMemoryDir: "/run/shm"}, response.mps())
	require.Error(t, response.merge(encoded[:len(encoded)-1]))

	gkeResponse := AllocateResponse{Mounts: map[string]string{"/tmp/nvidia-mps": "/run/pipe"}}
	assert.Equal(t, MPS{PipeDir: "/run/pipe"}, gkeResponse.mps(), "GKE's plugin does not set the variable")
}

func specWith(nodes ...inventory.DeviceNode) *specs.Spec {
	spec := &specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}
	for _, node := range nodes {
		spec.Linux.Devices = append(spec.Linux.Devices, specs.LinuxDevice{
			Path:  node.Path,
			Type:  "c",
			Major: int64(node.Major),
			Minor: int64(node.Minor),
		})
	}
	return spec
}

// resolveGrantOfClaim resolves one DRA claim with a CDI resolver that returns spec and err.
func resolveGrantOfClaim(driver string, spec *specs.Spec, err error) (Grant, error) {
	record := Record{Allocations: []Allocation{{Resource: ClaimPrefix + driver, IDs: []string{"a/b=c"}}}}
	return ResolveGrant(record, migHost, func([]string) (*specs.Spec, error) { return spec, err })
}

func TestResolveGrantIdentifiesClaimedGPUsByDeviceNode(t *testing.T) {
	grant, err := resolveGrantOfClaim("gpu.nvidia.com", specWith(mig2.Nodes()...), nil)
	require.NoError(t, err)
	assert.Equal(t, DeviceSet{GPUs: []inventory.GPU{mig2}}, grant.PodDevices())
	assert.Empty(t, grant.ContainerDevices("other", false, specWith()).GPUs)

	// The pod can add other device nodes to the spec itself, and those are not granted.
	spec := specWith(append(mig2.Nodes(), mig1.Nodes()...)...)
	assert.Equal(t, []inventory.GPU{mig2}, grant.ContainerDevices("user", false, spec).GPUs)
}

func TestResolveGrantRejectsOnlyUnresolvableNVIDIAClaims(t *testing.T) {
	_, err := resolveGrantOfClaim("gpu.nvidia.com", specWith(inventory.GPU{Minor: 7}.Nodes()...), nil)
	require.ErrorContains(t, err, "the driver lists no GPU behind /dev/nvidia7")
	_, err = resolveGrantOfClaim("gpu.nvidia.com", nil, errors.New("no such device"))
	require.ErrorContains(t, err, "the DRA claim of driver gpu.nvidia.com: no such device")

	grant, err := resolveGrantOfClaim("nic.example.com", nil, errors.New("no such device"))
	require.NoError(t, err, "another vendor's claim is ignored")
	assert.True(t, grant.PodDevices().Empty())
}
