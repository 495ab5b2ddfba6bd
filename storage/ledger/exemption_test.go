package ledger

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestExemptions(t *testing.T) {
	const threshold, margin = 150, 10
	for name, tc := range map[string]struct {
		free, size int64
		critical   bool
		fits       bool
	}{
		"a small pull inside the margin":           {free: 158, size: 5, fits: true},
		"a small pull that would cross":            {free: 153, size: 5},
		"a small pull under disk pressure":         {free: 100, size: 5, fits: true},
		"a small pull on a full disk":              {free: 3, size: 5},
		"a large pull under disk pressure":         {free: 100, size: 50},
		"a critical pull under disk pressure":      {free: 100, size: 50, critical: true, fits: true},
		"a small critical pull that would cross":   {free: 153, size: 5, critical: true, fits: true},
		"a critical pull that would fill the disk": {free: 55, size: 50, critical: true},
	} {
		budgets := []Budget{{
			Usage:      eviction.FilesystemUsage{Capacity: 1000, Available: tc.free},
			Thresholds: eviction.FilesystemThresholds{Bytes: eviction.Level{Value: threshold}},
			Margin:     margin,
		}}
		need := Need{{Digest: "layer"}: {Bytes: tc.size}}
		exemption := Exemption{Small: IsSmall(need, budgets), Critical: tc.critical}
		_, shortfall := checkFit(exemption.Apply(budgets), newDemand(Claim{Need: need}, nil, need))
		assert.Equal(t, tc.fits, shortfall == nil, name)
	}
}
