package allocation

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func FuzzFindGPUMatchesOnlyExactIDs(f *testing.F) {
	names := map[inventory.GPU]string{
		parentGPU: "GPU-a|nvidia1",
		wholeGPU:  "GPU-b|nvidia0",
		mig1:      "MIG-1|nvidia1/gi1",
		mig2:      "MIG-2|nvidia1/gi2",
	}
	for _, id := range []string{"GPU-a", "MIG-1::3", "nvidia0/vgpu7", "nvidia1/gi2", "nvidia01", "::0"} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		// Add a GPU whose UUID the driver has not read yet.
		gpu, err := findGPU(id, append(slices.Clone(migHost.GPUs), inventory.GPU{Minor: 3}))
		if err != nil {
			assert.Zero(t, gpu)
			return
		}
		name, known := names[gpu]
		if !known {
			name = "nvidia3"
		}
		assert.Regexp(t, `^(`+name+`)($|::|/vgpu\d+$)`, id)
	})
}

func FuzzAllocateResponseMergeAgreesWithProtobuf(f *testing.F) {
	encoded, err := proto.Marshal(&pluginapi.ContainerAllocateResponse{
		Envs:        map[string]string{"NVIDIA_IMEX_CHANNELS": "0, 3"},
		Mounts:      []*pluginapi.Mount{{ContainerPath: "/dev/shm", HostPath: "/run/shm", ReadOnly: true}},
		Devices:     []*pluginapi.DeviceSpec{{HostPath: "/dev/nvidiactl"}},
		Annotations: map[string]string{"cdi.k8s.io/x": "a/gpu=GPU-a"},
		CdiDevices:  []*pluginapi.CDIDevice{{Name: "a/imex-channel=2"}},
	})
	require.NoError(f, err)
	f.Add(encoded)
	// A CDI device with two names.
	f.Add([]byte("\x2a\x06\x0a\x01a\x0a\x01b"))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var got AllocateResponse
		err := got.merge(encoded)
		var reference pluginapi.ContainerAllocateResponse
		if proto.Unmarshal(encoded, &reference) != nil {
			return
		}
		require.NoError(t, err)
		want := AllocateResponse{Env: reference.GetEnvs(), Annotations: reference.GetAnnotations(), Mounts: map[string]string{}}
		for _, mount := range reference.GetMounts() {
			want.Mounts[mount.GetContainerPath()] = mount.GetHostPath()
		}
		for _, device := range reference.GetCdiDevices() {
			want.CDIDevices = append(want.CDIDevices, device.GetName())
		}
		slices.Sort(want.CDIDevices)
		// Compare the printed forms, in which a nil map and an empty map are equal.
		assert.Equal(t, fmt.Sprintf("%q", want), fmt.Sprintf("%q", got))
	})
}

func FuzzChannelsAreTheSameForEachListStrategy(f *testing.F) {
	for _, id := range []uint64{0, 2047, 1 << 32} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id uint64) {
		var want []uint32
		if id < 1<<32 {
			want = []uint32{uint32(id)}
		}
		text := strconv.FormatUint(id, 10)
		for _, response := range []AllocateResponse{
			{Env: map[string]string{"NVIDIA_IMEX_CHANNELS": text + ", " + text}},
			{Mounts: map[string]string{"/var/run/nvidia-container-devices/imex/" + text: "/dev/null"}},
			{Annotations: map[string]string{"cdi.k8s.io/x": "a/gpu=1,a/imex-channel=" + text}},
			{CDIDevices: []string{"a/imex-channel=" + text}},
		} {
			assert.Equal(t, want, response.channels(), "%v", response)
		}
	})
}

func FuzzParsersReturnOnlyThePodsOwnDevices(f *testing.F) {
	f.Add("3f2a-77", "3f2a-778", "GPU-a::1", uint16(90))
	f.Add("u", "U", `k8s.gpu.nvidia.com/claim="u"`, uint16(0))
	f.Fuzz(func(t *testing.T, uid, other, id string, cut uint16) {
		if uid == "" || other == "" || uid == other || !utf8.ValidString(strings.Join([]string{uid, other, id}, " ")) {
			return
		}
		type object = map[string]any
		encode := func(value any) []byte {
			data, err := json.Marshal(value)
			require.NoError(t, err)
			return data
		}
		var entries, claims []object
		addPod := func(podUID, deviceID string) {
			entries = append(entries, object{
				"PodUID":        podUID,
				"ContainerName": "main",
				"ResourceName":  "nvidia.com/gpu",
				"DeviceIDs":     object{"0": []string{deviceID}},
			})
			claims = append(claims, object{
				"PodUIDs":     object{podUID: object{}},
				"DriverState": object{"d": object{"Devices": []object{{"CDIDeviceIDs": []string{deviceID}}}}},
			})
		}
		addPod(other, "theirs")
		addPod(uid, id)

		checkpoint := encode(object{"Data": object{"PodDeviceEntries": entries}})
		record, err := parseCheckpoint(checkpoint, uid)
		require.NoError(t, err)
		assert.Equal(t, []Allocation{{Container: "main", Resource: "nvidia.com/gpu", IDs: []string{id}}}, record.Allocations)
		state := encode(object{"Data": string(encode(object{"ClaimInfoStateList": claims}))})
		claimed, err := parseClaims(state, uid)
		require.NoError(t, err)
		assert.Equal(t, []Allocation{{Resource: ClaimPrefix + "d", IDs: []string{id}}}, claimed)

		// A truncated file must be an error, and must not be read as "no GPUs".
		_, err = parseCheckpoint(checkpoint[:int(cut)%len(checkpoint)], uid)
		require.Error(t, err)
		_, err = parseClaims(state[:int(cut)%len(state)], uid)
		require.Error(t, err)
	})
}

func FuzzParsersRejectOtherFormats(f *testing.F) {
	f.Add(`{"Data": {"PodDeviceEntries": [{"PodUID": "u", "ContainerName": "c", "ResourceName": "nvidia.com/gpu", ` +
		`"DeviceIDs": {"0": ["GPU-a"]}, "AllocResp": "KgMKAWE="}]}}`)
	f.Add(`{"Data": "{\"ClaimInfoStateList\": [{\"PodUIDs\": {\"u\": {}}, ` +
		`\"DriverState\": {\"d\": {\"Devices\": [{\"CDIDeviceIDs\": [\"a/b=c\"]}]}}}]}"}`)
	f.Add(`{"Data": {"Entries": []}}`)
	f.Add("null")
	f.Fuzz(func(t *testing.T, text string) {
		record, checkpointErr := parseCheckpoint([]byte(text), "u")
		claims, claimsErr := parseClaims([]byte(text), "u")
		if checkpointErr != nil {
			assert.Zero(t, record)
		}
		if claimsErr != nil {
			assert.Empty(t, claims)
		}
		assert.True(t, checkpointErr != nil || claimsErr != nil, "a file cannot be both a checkpoint and a DRA state")
		for _, allocation := range record.Allocations {
			assert.NotEmpty(t, allocation.Container, "%v", allocation)
			assert.NotEmpty(t, allocation.Resource, "%v", allocation)
			assert.True(t, slices.IsSorted(allocation.IDs), "%v", allocation)
		}
		for _, claim := range claims {
			assert.True(t, claim.isClaim() && claim.Container == "", "%v", claim)
		}
	})
}
