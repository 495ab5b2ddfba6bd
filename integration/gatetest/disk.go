package gatetest

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
)

// LeaveSpaceForPulls fills the disk until the free space equals the eviction threshold plus the margin plus bytes.
func (g Gate) LeaveSpaceForPulls(t *testing.T, bytes int64) {
	t.Helper()
	space := g.Status(t).Filesystems[0].Bytes
	wantFree := space.Threshold + space.Margin + bytes
	require.NoError(t, g.LeaveFree(float64(wantFree)/float64(space.Capacity)))
}

// RequireAboveThreshold samples the free space until the test ends. It then fails the test if any sample was below
// the eviction threshold.
func (g Gate) RequireAboveThreshold(t *testing.T) {
	t.Helper()
	threshold := g.Status(t).Filesystems[0].Bytes.Threshold
	minFree := WatchDisk(t.Context(), g.Node)
	t.Cleanup(func() {
		t.Logf("the lowest free space was %d MB above the eviction threshold", (minFree()-threshold)/mb)
		assert.GreaterOrEqual(t, minFree(), threshold)
	})
}

// WatchDisk samples the free space of the node's disk every millisecond until ctx is done. The returned function
// reports the lowest number of free bytes seen so far.
func WatchDisk(ctx context.Context, n *node.Node) (minFree func() int64) {
	const largerThanAnyDisk = 1 << 62
	var lowest atomic.Int64
	lowest.Store(largerThanAnyDisk)

	sample := func() int64 {
		usage, err := n.Disk()
		if err == nil && usage.Available < lowest.Load() && ctx.Err() == nil {
			lowest.Store(usage.Available)
		}
		return lowest.Load()
	}
	go func() {
		for ctx.Err() == nil {
			sample()
			time.Sleep(time.Millisecond)
		}
	}()
	return sample
}
