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

var hostGPUs = []inventory.GPU{{UUID: "GPU-a", Minor: 2}, {UUID: "GPU-b", Minor: 0}, {UUID: "GPU-c", Minor: 1}, {Minor: 3}}

// gpusOf returns the GPUs of a container whose spec has no devices.
func gpusOf(g Grant, container string, privileged bool) []inventory.GPU {
	return g.ContainerDevices(container, privileged, &specs.Spec{Linux: &specs.Linux{}}).GPUs
}

func TestEstablishFromDevicePluginAllocations(t *testing.T) {
	g, err := ResolveGrant(Record{Allocations: []Allocation{
		{"runner", "nvidia.com/gpu", []string{"GPU-c"}},
		{"shared", "nvidia.com/gpu.shared", []string{"GPU-a::1", "GPU-a::7"}},
		{"runner", "nvidia.com/hostdev", []string{"0000:3b:00.0"}},
		{"runner", "example.com/fpga", []string{"GPU-b"}},
	}}, inventory.Host{GPUs: hostGPUs}, nil)
	require.NoError(t, err)
	assert.Equal(t, hostGPUs[2:3], gpusOf(g, "runner", false))
	assert.Equal(t, hostGPUs[:1], gpusOf(g, "shared", false))
	assert.Empty(t, gpusOf(g, "dockerd", false))
	assert.Equal(t, []inventory.GPU{hostGPUs[0], hostGPUs[2]}, gpusOf(g, "dockerd", true))
}

func TestEstablishNeverGuesses(t *testing.T) {
	for _, id := range []string{"GPU-z", "MIG-a", "nvidia9", "nvidia0/gi1", "0", "", "all"} {
		record := Record{Allocations: []Allocation{{"main", "nvidia.com/gpu", []string{id}}}}
		_, err := ResolveGrant(record, inventory.Host{GPUs: hostGPUs}, nil)
		assert.ErrorContains(t, err, "nvidia.com/gpu of container main: ", id)
	}
}

func TestKubeletsRecords(t *testing.T) {
	const entries = `{"Data": {"PodDeviceEntries": [
		{"PodUID": "u", "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": ["GPU-b"], "1": ["GPU-a"]}, "AllocResp": ""},
		{"PodUID": "other", "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ["GPU-c"]}}]}, "Checksum": 1}`
	claim := func(driver string) string {
		return `{"Data": ` + strconv.Quote(`{"ClaimInfoStateList": [{"PodUIDs": {"u": {}}, "DriverState": {"`+driver+`": {"Devices": []}}}]}`) + `}`
	}
	for name, c := range map[string]struct {
		files map[string]string
		want  []Allocation
		fault string
	}{
		"by UID":             {files: map[string]string{checkpointName: entries}, want: []Allocation{{"main", "nvidia.com/gpu", []string{"GPU-a", "GPU-b"}}}},
		"no allocations":     {files: map[string]string{checkpointName: `{"Data": {"PodDeviceEntries": null}}`}},
		"no plugin has run":  {},
		"truncated":          {files: map[string]string{checkpointName: entries[:50]}, fault: "agent is down"},
		"another shape":      {files: map[string]string{checkpointName: `{"Data": {}}`}, fault: "agent is down"},
		"a renamed field":    {files: map[string]string{checkpointName: `{"Data": {"PodDeviceEntries": [{"Pod": "u"}]}}`}, fault: "agent is down"},
		"a claim for a GPU":  {files: map[string]string{draStateName: claim("gpu.nvidia.com")}, want: []Allocation{{Resource: "claim:gpu.nvidia.com"}}},
		"a claim for others": {files: map[string]string{draStateName: claim("nic.example.com")}, want: []Allocation{{Resource: "claim:nic.example.com"}}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for file, text := range c.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600))
			}
			got, err := Kubelet{dir, dir, agentDown}.Record(t.Context(), workload.Pod{UID: "u"})
			if c.fault != "" {
				require.ErrorContains(t, err, c.fault)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.want, got.Allocations)
		})
	}
}

func TestNoKubeletIsNoGrant(t *testing.T) {
	_, err := Kubelet{DevicePluginDir: filepath.Join(t.TempDir(), "absent"), Fallback: agentDown}.Record(t.Context(), workload.Pod{UID: "u"})
	require.ErrorIs(t, err, os.ErrNotExist)
}

func agentDown(context.Context, workload.Pod) ([]Allocation, error) {
	return nil, errors.New("agent is down")
}
