package checkpoint

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/disk"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/node"
)

func TestHoldLimit(t *testing.T) {
	const second = time.Second
	for name, c := range map[string]struct {
		facts holdFacts
		want  time.Duration
	}{
		"disk pressure":          {holdFacts{grace: 2 * second, pressure: pressure{disk: true}}, 90 * second},
		"a soft eviction":        {holdFacts{grace: 30 * second, pressure: pressure{disk: true}}, 90 * second},
		"memory pressure":        {holdFacts{grace: 2 * second, pressure: pressure{disk: true, memory: true}}, 15 * second},
		"a storage limit":        {holdFacts{grace: 2 * second, deletion: DeletionNotRequested}, 90 * second},
		"a failed probe":         {holdFacts{grace: 30 * second, deletion: DeletionNotRequested}, 0},
		"no evidence, no agent":  {holdFacts{grace: 2 * second}, 0},
		"deleted under pressure": {holdFacts{grace: 2 * second, pressure: pressure{disk: true}, deletion: DeletionRequested}, 0},
		"an impatient kubelet":   {holdFacts{grace: 2 * second, pressure: pressure{disk: true}, callTime: 32 * second}, 27 * second},
	} {
		c.facts.settings = config.Default().Checkpoint
		assert.Equal(t, c.want, c.facts.limit(), name)
	}
}

func TestRealGrace(t *testing.T) {
	const timeout, fallback = 2 * time.Minute, 30 * time.Second
	assert.Equal(t, 2*time.Second, realGrace(timeout+1990*time.Millisecond, timeout, fallback))
	assert.Equal(t, 17*time.Second, realGrace(timeout+16300*time.Millisecond, timeout, fallback))
	assert.Equal(t, fallback, realGrace(12*time.Second, timeout, fallback), "crictl's deadline")
}

func TestPressure(t *testing.T) {
	free := func(bytes, inodes int64) disk.Usage {
		return disk.Usage{Path: "/disk", Capacity: 100e9, Available: bytes, Inodes: 1000, InodesFree: inodes}
	}
	total, available := parseMeminfo("MemTotal:  8000000 kB\nMemFree:  20000 kB\nMemAvailable:  900000 kB\nInactive(file):  30000 kB\n")
	for name, c := range map[string]struct {
		gauges   gauges
		cause    journal.Cause
		evidence []string
		full     bool
	}{
		"nothing measured":   {gauges{}, journal.CauseUnknown, nil, false},
		"above nodefs's 10%": {gauges{nodeFS: free(12e9, 900)}, journal.CauseUnknown, nil, false},
		"below imagefs's 15%": {
			gauges{nodeFS: free(12e9, 900), imageFS: free(12e9, 900)},
			journal.CauseDiskPressure,
			[]string{"12 GB free on /disk, and kubelet evicts below 15 GB (imagefs.available<15%)"},
			false,
		},
		"inodes": {
			gauges{nodeFS: free(50e9, 10)},
			journal.CauseDiskPressure,
			[]string{"10 inodes free on /disk, and kubelet evicts below 50 inodes (nodefs.inodesFree<5%)"},
			false,
		},
		"about to fill": {
			gauges{nodeFS: free(5e8, 900)},
			journal.CauseDiskPressure,
			[]string{"500 MB free on /disk, and kubelet evicts below 10 GB (nodefs.available<10%)"},
			true,
		},
		"memory": {
			gauges{memoryTotal: total, memoryAvailable: available},
			journal.CauseMemoryPressure,
			[]string{"51.2 MB free in memory, and kubelet evicts below 104.9 MB (memory.available<100Mi)"},
			false,
		},
	} {
		p := c.gauges.compare(node.Defaults())
		assert.Equal(t, c.cause, p.cause(), name)
		assert.Equal(t, c.evidence, p.evidence, name)
		assert.Equal(t, c.full, p.diskFull, name)
	}
}
