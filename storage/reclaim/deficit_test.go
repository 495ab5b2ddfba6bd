package reclaim

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

func TestDeficits(t *testing.T) {
	layer := func(name string, bytes int64) ledger.Need { return ledger.Need{{Digest: name}: {Bytes: bytes}} }
	partly := PullNeedingGC{Unwritten: layer("a", 500), Written: layer("a", 80)}
	for name, c := range map[string]struct {
		room       int64
		claims     Claims
		due, whole int64
	}{
		"nothing has arrived":    {100, Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 500)}}}, -100, 400},
		"four fifths are used":   {20, Claims{PullsNeedingGC: []PullNeedingGC{partly}}, 0, 480},
		"twins count once":       {20, Claims{PullsNeedingGC: []PullNeedingGC{partly, partly}}, 0, 480},
		"little is left":         {0, Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 5), Written: layer("a", 80)}}}, 5, 5},
		"each earns its own":     {20, Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 1), Written: layer("a", 800)}, {Unwritten: layer("b", 500)}}}, -19, 481},
		"after a restart":        {100, Claims{PullsNeedingGC: []PullNeedingGC{{Unwritten: layer("a", 500), InitialAllowance: layer("a", 200)}}}, 100, 400},
		"others' room is kept":   {20, Claims{Reserved: layer("b", 30), PullsNeedingGC: []PullNeedingGC{partly}}, 30, 510},
		"a request, once landed": {20, Claims{Requests: ledger.Requests{Own: 70}}, 50, 50},
	} {
		due, whole := c.claims.Deficits([]ledger.Budget{{Usage: eviction.FilesystemUsage{Available: 160 + c.room}, Thresholds: eviction.FilesystemThresholds{Bytes: eviction.Level{Value: 150}}, Margin: 10}})
		assert.Equal(t, [2]int64{c.due, c.whole}, [2]int64{due[0].Bytes, whole[0].Bytes}, name)
		assert.Equal(t, c.due > 0, due.Any(), name)
	}
}
