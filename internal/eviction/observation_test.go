package eviction

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGaugesAgainstUpstreamsThresholds(t *testing.T) {
	facts := DefaultNodeConfig()
	total, available := parseMeminfo("MemTotal:  8000000 kB\nMemFree:  20000 kB\nMemAvailable:  900000 kB\nInactive(file):  30000 kB\n")
	for text, g := range map[string]Observation{
		"51.2 MB free in memory, and kubelet evicts below 104.9 MB (memory.available<100Mi)": newObservation(facts, MemoryAvailable, ResourceMemory, "in memory", available, total),
		"12 GB free on /disk, and kubelet evicts below 15 GB (imagefs.available<15%)":        newObservation(facts, ImageFSAvailable, ResourceBytes, "on /disk", 12e9, 100e9),
		"10 inodes free on /disk, and kubelet evicts below 50 inodes (nodefs.inodesFree<5%)": newObservation(facts, NodeFSInodes, ResourceInodes, "on /disk", 10, 1000),
	} {
		assert.True(t, g.BelowThreshold(), text)
		assert.Equal(t, text, g.String())
	}
	assert.False(t, newObservation(facts, NodeFSAvailable, ResourceBytes, "", 12e9, 100e9).BelowThreshold())
	assert.False(t, newObservation(NodeConfig{}, MemoryAvailable, ResourceMemory, "", -1, 100).BelowThreshold(), "no threshold")
}

func TestADiskThatCannotBeMeasuredIsLeftOut(t *testing.T) {
	dir := t.TempDir()
	gauges := ObserveDisks(NodeConfig{ImageRoot: dir + "/missing", KubeletRoot: dir})
	require.NotEmpty(t, gauges)
	for _, g := range gauges {
		assert.Equal(t, "on "+dir, g.Where)
	}
}
