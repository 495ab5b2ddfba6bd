package checkpoint

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestHoldLimit(t *testing.T) {
	const second = time.Second
	for name, c := range map[string]struct {
		inputs holdInputs
		want   time.Duration
	}{
		"disk pressure":          {holdInputs{grace: 2 * second, pressure: evidence{disk: true}}, 90 * second},
		"a soft eviction":        {holdInputs{grace: 30 * second, pressure: evidence{disk: true}}, 90 * second},
		"memory pressure":        {holdInputs{grace: 2 * second, pressure: evidence{disk: true, memory: true}}, 15 * second},
		"a storage limit":        {holdInputs{grace: 2 * second, deletion: DeletionNotRequested}, 90 * second},
		"a failed probe":         {holdInputs{grace: 30 * second, deletion: DeletionNotRequested}, 0},
		"no evidence, no agent":  {holdInputs{grace: 2 * second}, 0},
		"deleted under pressure": {holdInputs{grace: 2 * second, pressure: evidence{disk: true}, deletion: DeletionRequested}, 0},
		"an impatient kubelet":   {holdInputs{grace: 2 * second, pressure: evidence{disk: true}, callTime: 32 * second}, 27 * second},
	} {
		c.inputs.config = config.Default().Checkpoint
		assert.Equal(t, c.want, c.inputs.limit(), name)
	}
}

func TestRealGrace(t *testing.T) {
	const timeout, fallback = 2 * time.Minute, 30 * time.Second
	assert.Equal(t, 2*time.Second, realGrace(timeout+1990*time.Millisecond, timeout, fallback))
	assert.Equal(t, 17*time.Second, realGrace(timeout+16300*time.Millisecond, timeout, fallback))
	assert.Equal(t, fallback, realGrace(12*time.Second, timeout, fallback), "crictl's deadline")
}

func TestWeigh(t *testing.T) {
	disk := func(left int64) eviction.Observation {
		return eviction.Observation{Resource: eviction.ResourceBytes, Available: left, Capacity: 100e9, Level: 15e9}
	}
	inodes, memory := eviction.Observation{Resource: eviction.ResourceInodes, Available: 1, Capacity: 1000, Level: 50}, eviction.Observation{Resource: eviction.ResourceMemory, Available: 1, Capacity: 1000, Level: 50}
	for name, c := range map[string]struct {
		observations []eviction.Observation
		cause        journal.Cause
		detail       journal.Detail
		readings     int
		full         bool
	}{
		"nothing measured":       {nil, journal.CauseUnknown, "", 0, false},
		"enough":                 {[]eviction.Observation{disk(16e9)}, journal.CauseUnknown, "", 0, false},
		"one disk under 2 names": {[]eviction.Observation{disk(12e9), disk(12e9)}, journal.CauseDiskPressure, "", 1, false},
		"inodes":                 {[]eviction.Observation{disk(50e9), inodes}, journal.CauseDiskPressure, journal.DetailInodes, 1, false},
		"about to fill":          {[]eviction.Observation{disk(5e8)}, journal.CauseDiskPressure, "", 1, true},
		"memory comes first":     {[]eviction.Observation{memory, disk(12e9)}, journal.CauseMemoryPressure, "", 2, false},
	} {
		e := weigh(c.observations)
		cause, detail := e.cause()
		assert.Equal(t, c.cause, cause, name)
		assert.Equal(t, c.detail, detail, name)
		assert.Len(t, e.readings, c.readings, name)
		assert.Equal(t, c.full, e.diskFull, name)
	}
}
