package eviction

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/units"
)

func TestOf(t *testing.T) {
	usage := FilesystemUsage{Device: 1, Capacity: 1000, Inodes: 200}
	facts := DefaultNodeConfig()
	assert.Equal(t, Level{150, "imagefs.available<15%"}, ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 1}, facts, nil).Bytes, "the stricter of both")
	assert.Equal(t, FilesystemThresholds{Level{100, "nodefs.available<10%"}, Level{10, "nodefs.inodesFree<5%"}}, ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 2}, facts, nil))
	assert.Zero(t, ThresholdsFor(usage, Filesystems{NodeFS: 2, ImageFS: 3}, facts, nil).Bytes.Value, "a disk that kubelet does not watch")
	assert.Equal(t, Level{50, "reserve.floor = 5%"}, ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 1}, facts, &units.Amount{Percent: 5}).Bytes)
}
