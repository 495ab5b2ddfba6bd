package allocation

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

var hostGPUs = []inventory.GPU{
	{UUID: "GPU-a", Minor: 2},
	{UUID: "GPU-b", Minor: 0},
	{UUID: "GPU-c", Minor: 1},
	{Minor: 3},
}

// gpusOf returns the GPUs of a container whose spec has no devices.
func gpusOf(grant Grant, container string, privileged bool) []inventory.GPU {
	return grant.ContainerDevices(container, privileged, &specs.Spec{Linux: &specs.Linux{}}).GPUs
}

func TestResolveGrantFromDevicePluginAllocations(t *testing.T) {
	grant, err := ResolveGrant(Record{Allocations: []Allocation{
		{Container: "runner", Resource: "nvidia.com/gpu", IDs: []string{"GPU-c"}},
		{Container: "shared", Resource: "nvidia.com/gpu.shared", IDs: []string{"GPU-a::1", "GPU-a::7"}},
		{Container: "runner", Resource: "nvidia.com/hostdev", IDs: []string{"0000:3b:00.0"}},
		{Container: "runner", Resource: "example.com/fpga", IDs: []string{"GPU-b"}},
	}}, inventory.Host{GPUs: hostGPUs}, nil)
	require.NoError(t, err)
	assert.Equal(t, hostGPUs[2:3], gpusOf(grant, "runner", false))
	assert.Equal(t, hostGPUs[:1], gpusOf(grant, "shared", false))
	assert.Empty(t, gpusOf(grant, "dockerd", false))
	assert.Equal(t, []inventory.GPU{hostGPUs[0], hostGPUs[2]}, gpusOf(grant, "dockerd", true))
}

func TestResolveGrantRejectsUnknownDeviceIDs(t *testing.T) {
	for _, id := range []string{"GPU-z", "MIG-a", "nvidia9", "nvidia0/gi1", "0", "", "all"} {
		record := Record{Allocations: []Allocation{{Container: "main", Resource: "nvidia.com/gpu", IDs: []string{id}}}}
		_, err := ResolveGrant(record, inventory.Host{GPUs: hostGPUs}, nil)
		assert.ErrorContains(t, err, "nvidia.com/gpu of container main: ", id)
	}
}

func TestKubeletRecordReadsCheckpointAndClaims(t *testing.T) {
	const entries = `{"Data": {"PodDeviceEntries": [
		{"PodUID": "u", "ContainerName": "main", "ResourceName": "nvidia.com/gpu",
			"DeviceIDs": {"0": ["GPU-b"], "1": ["GPU-a"]}, "AllocResp": ""},
		{"PodUID": "other", "ContainerName": "main", "ResourceName": "nvidia.com/gpu",
			"DeviceIDs": {"-1": ["GPU-c"]}}]}, "Checksum": 1}`
	claim := func(driver string) string {
		state := `{"ClaimInfoStateList": [{"PodUIDs": {"u": {}}, "DriverState": {"` + driver + `": {"Devices": []}}}]}`
		return `{"Data": ` + strconv.Quote(state) + `}`
	}
	for name, c := range map[string]struct {
		files   map[string]string
		want    []Allocation
		wantErr string
	}{
		"by UID": {
			files: map[string]string{checkpointName: entries},
			want:  []Allocation{{Container: "main", Resource: "nvidia.com/gpu", IDs: []string{"GPU-a", "GPU-b"}}},
		},
		"no allocations": {
			files: map[string]string{checkpointName: `{"Data": {"PodDeviceEntries": null}}`},
		},
		"no plugin has run": {},
		"truncated": {
			files:   map[string]string{checkpointName: entries[:50]},
			wantErr: "agent is down",
		},
		"an unknown format": {
			files:   map[string]string{checkpointName: `{"Data": {}}`},
			wantErr: "agent is down",
		},
		"a renamed field": {
			files:   map[string]string{checkpointName: `{"Data": {"PodDeviceEntries": [{"Pod": "u"}]}}`},
			wantErr: "agent is down",
		},
		"a claim for a GPU": {
			files: map[string]string{draStateName: claim("gpu.nvidia.com")},
			want:  []Allocation{{Resource: "claim:gpu.nvidia.com"}},
		},
		"a claim for a NIC": {
			files: map[string]string{draStateName: claim("nic.example.com")},
			want:  []Allocation{{Resource: "claim:nic.example.com"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for file, text := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600))
			}
			kubelet := Kubelet{DevicePluginDir: dir, RootDir: dir, Fallback: agentDown}
			got, err := kubelet.Record(t.Context(), workload.Pod{UID: "u"})
			if c.wantErr != "" {
				require.ErrorContains(t, err, c.wantErr)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.want, got.Allocations)
		})
	}
}

func TestKubeletRecordFailsWithoutDevicePluginDir(t *testing.T) {
	kubelet := Kubelet{DevicePluginDir: filepath.Join(t.TempDir(), "absent"), Fallback: agentDown}
	_, err := kubelet.Record(t.Context(), workload.Pod{UID: "u"})
	require.ErrorIs(t, err, os.ErrNotExist)
}

func agentDown(context.Context, workload.Pod) ([]Allocation, error) {
	return nil, errors.New("agent is down")
}
