package eviction

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/units"
)

func TestThresholdsFor(t *testing.T) {
	usage := FilesystemUsage{Device: 1, Capacity: 1000, Inodes: 200}
	nodeConfig := DefaultNodeConfig()

	shared := ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 1}, nodeConfig, nil)
	assert.Equal(t, Level{Value: 150, Source: "imagefs.available<15%"}, shared.Bytes, "the higher threshold applies")

	nodeFSOnly := ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 2}, nodeConfig, nil)
	assert.Equal(t, FilesystemThresholds{
		Bytes:  Level{Value: 100, Source: "nodefs.available<10%"},
		Inodes: Level{Value: 10, Source: "nodefs.inodesFree<5%"},
	}, nodeFSOnly)

	unmonitored := ThresholdsFor(usage, Filesystems{NodeFS: 2, ImageFS: 3}, nodeConfig, nil)
	assert.Zero(t, unmonitored.Bytes.Value, "kubelet does not monitor this filesystem")

	overridden := ThresholdsFor(usage, Filesystems{NodeFS: 1, ImageFS: 1}, nodeConfig, &units.Amount{Percent: 5})
	assert.Equal(t, Level{Value: 50, Source: "reserve.floor = 5%"}, overridden.Bytes)
}
