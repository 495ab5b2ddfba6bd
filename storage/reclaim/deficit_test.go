package reclaim

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

func TestDeficits(t *testing.T) {
	const (
		threshold = 150
		margin    = 10
	)
	layer := func(name string, bytes int64) ledger.Need {
		return ledger.Need{{Digest: name}: {Bytes: bytes}}
	}
	partlyWritten := PullNeedingGC{Unwritten: layer("a", 500), Written: layer("a", 80)}

	tests := map[string]struct {
		// free is the free space above the eviction threshold and the margin.
		free          int64
		claims        Claims
		wantImmediate int64
		wantTotal     int64
	}{
		"nothing is written yet": {
			free:          100,
			claims:        Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 500)}}},
			wantImmediate: -100,
			wantTotal:     400,
		},
		"the free space equals the allowance": {
			free:          20,
			claims:        Claims{PullsNeedingGC: []PullNeedingGC{partlyWritten}},
			wantImmediate: 0,
			wantTotal:     480,
		},
		"a shared layer counts once": {
			free:          20,
			claims:        Claims{PullsNeedingGC: []PullNeedingGC{partlyWritten, partlyWritten}},
			wantImmediate: 0,
			wantTotal:     480,
		},
		"less than the allowance is left to write": {
			free:          0,
			claims:        Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 5), Written: layer("a", 80)}}},
			wantImmediate: 5,
			wantTotal:     5,
		},
		"each pull has its own allowance": {
			free: 20,
			claims: Claims{PullsNeedingGC: []PullNeedingGC{
				{Unwritten: layer("a", 1), Written: layer("a", 800)},
				{Unwritten: layer("b", 500)},
			}},
			wantImmediate: -19,
			wantTotal:     481,
		},
		"a restarted pull has an initial allowance": {
			free:          100,
			claims:        Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 500), InitialAllowance: layer("a", 200)}}},
			wantImmediate: 100,
			wantTotal:     400,
		},
		"the reservations of other pulls count in full": {
			free:          20,
			claims:        Claims{Reserved: layer("b", 30), PullsNeedingGC: []PullNeedingGC{partlyWritten}},
			wantImmediate: 30,
			wantTotal:     510,
		},
	}
	for name, tc := range tests {
		budget := ledger.Budget{
			Usage:      eviction.FilesystemUsage{Available: threshold + margin + tc.free},
			Thresholds: eviction.FilesystemThresholds{Bytes: eviction.Level{Value: threshold}},
			Margin:     margin,
		}
		immediate, total := tc.claims.Deficits([]ledger.Budget{budget})
		assert.Equal(t, tc.wantImmediate, immediate[0].Bytes, name)
		assert.Equal(t, tc.wantTotal, total[0].Bytes, name)
		assert.Equal(t, tc.wantImmediate > 0, immediate.Any(), name)
	}
}
