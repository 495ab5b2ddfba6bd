package checkpoint

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
)

type factEdit func(*stopFacts)

// stopWith returns the facts of a stop with 2 s of grace, for a pod that asks for 30 s.
func stopWith(edits ...factEdit) stopFacts {
	facts := stopFacts{config: config.Default().Checkpoint, grace: 2 * time.Second, podGrace: 30 * time.Second}
	for _, edit := range edits {
		edit(&facts)
	}
	return facts
}

func byKubelet(f *stopFacts)  { f.info.Deletion = DeletionNotRequested }
func deleted(f *stopFacts)    { f.info.Deletion = DeletionRequested }
func restarting(f *stopFacts) { f.info.Restarting = true }
func withLimit(f *stopFacts)  { f.info.StorageLimits = []string{"a limit"} }
func probed(f *stopFacts)     { f.probed = true }
func fullGrace(f *stopFacts)  { f.grace = f.podGrace }
func diskLow(f *stopFacts)    { f.pressure = evidence{disk: true, readings: []string{"low"}} }
func diskWasLow(f *stopFacts) { f.recentPressure = journal.CauseDiskPressure }

func memoryLow(f *stopFacts) {
	f.pressure = evidence{memory: true, readings: []string{"low"}}
	f.memoryUsed = 1e9
}

func measured(bytes int64, exceeded string) factEdit {
	return func(f *stopFacts) { f.diskUsage = PodUsage{Bytes: bytes, Complete: true, ExceededLimit: exceeded} }
}

func TestHoldLimit(t *testing.T) {
	for name, tc := range map[string]struct {
		facts       stopFacts
		wantSeconds float64
	}{
		"disk pressure":                  {stopWith(diskLow), 90},
		"a soft eviction":                {stopWith(diskLow, fullGrace), 90},
		"an eviction of a probed pod":    {stopWith(byKubelet, diskLow, probed), 90},
		"pressure that has just ended":   {stopWith(byKubelet, diskWasLow), 90},
		"memory pressure":                {stopWith(memoryLow), 15},
		"a storage limit":                {stopWith(byKubelet, withLimit, probed, measured(2, "over")), 90},
		"too many files to measure":      {stopWith(byKubelet, withLimit), 90},
		"a short request timeout":        {stopWith(diskLow, func(f *stopFacts) { f.callTime = 32 * time.Second }), 27},
		"a short grace alone":            {stopWith(byKubelet), 0},
		"a limit that was not passed":    {stopWith(byKubelet, withLimit, measured(2, "")), 0},
		"a probe with a short grace":     {stopWith(byKubelet, probed, withLimit, diskWasLow), 0},
		"a failed probe under pressure":  {stopWith(byKubelet, probed, fullGrace, diskLow), 0},
		"a restart in place":             {stopWith(byKubelet, restarting, diskLow), 0},
		"a graceful shutdown of kubelet": {stopWith(byKubelet, diskLow, func(f *stopFacts) { f.shuttingDown = true }), 0},
		"no evidence and no agent":       {stopWith(), 0},
		"deleted under pressure":         {stopWith(deleted, diskLow), 0},
	} {
		assert.InDelta(t, tc.wantSeconds, tc.facts.holdLimit().Seconds(), 0, name)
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
	inodes := eviction.Observation{Resource: eviction.ResourceInodes, Available: 1, Capacity: 1000, Level: 50}
	memory := eviction.Observation{Resource: eviction.ResourceMemory, Available: 1, Capacity: 1000, Level: 50}
	for name, tc := range map[string]struct {
		observations []eviction.Observation
		cause        journal.Cause
		detail       journal.Detail
		readings     int
	}{
		"nothing measured":       {nil, journal.CauseUnknown, "", 0},
		"enough":                 {[]eviction.Observation{disk(16e9)}, journal.CauseUnknown, "", 0},
		"one disk under 2 names": {[]eviction.Observation{disk(12e9), disk(12e9)}, journal.CauseDiskPressure, "", 1},
		"inodes":                 {[]eviction.Observation{disk(50e9), inodes}, journal.CauseDiskPressure, journal.DetailInodes, 1},
		"memory comes first":     {[]eviction.Observation{memory, disk(12e9)}, journal.CauseMemoryPressure, "", 2},
	} {
		e := weigh(tc.observations)
		cause, detail := e.cause()
		assert.Equal(t, tc.cause, cause, name)
		assert.Equal(t, tc.detail, detail, name)
		assert.Len(t, e.readings, tc.readings, name)
	}
}
