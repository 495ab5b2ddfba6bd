package eviction

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestObservationWithTheDefaultThresholds(t *testing.T) {
	const meminfo = "MemTotal:  8000000 kB\nMemFree:  20000 kB\nMemAvailable:  900000 kB\nInactive(file):  30000 kB\n"
	nodeConfig := DefaultNodeConfig()
	total, available := parseMeminfo(meminfo)
	for _, tc := range []struct {
		observation Observation
		want        string
	}{
		{
			observation: nodeConfig.observe(MemoryAvailable, ResourceMemory, "in memory", available, total),
			want:        "51.2 MB free in memory, and kubelet evicts below 104.9 MB (memory.available<100Mi)",
		},
		{
			observation: nodeConfig.observe(ImageFSAvailable, ResourceBytes, "on /disk", 12e9, 100e9),
			want:        "12 GB free on /disk, and kubelet evicts below 15 GB (imagefs.available<15%)",
		},
		{
			observation: nodeConfig.observe(NodeFSInodes, ResourceInodes, "on /disk", 10, 1000),
			want:        "10 inodes free on /disk, and kubelet evicts below 50 inodes (nodefs.inodesFree<5%)",
		},
	} {
		assert.True(t, tc.observation.BelowThreshold(), tc.want)
		assert.Equal(t, tc.want, tc.observation.String())
	}
	assert.False(t, nodeConfig.observe(NodeFSAvailable, ResourceBytes, "", 12e9, 100e9).BelowThreshold())
	assert.False(t, NodeConfig{}.observe(MemoryAvailable, ResourceMemory, "", -1, 100).BelowThreshold(), "no threshold")
}

func TestObserveDisksOmitsAFilesystemThatCannotBeMeasured(t *testing.T) {
	dir := t.TempDir()
	observations := ObserveDisks(NodeConfig{ImageRoot: dir + "/missing", KubeletRoot: dir})
	require.NotEmpty(t, observations)
	for _, o := range observations {
		assert.Equal(t, "on "+dir, o.Where)
	}
}
