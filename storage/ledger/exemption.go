package ledger

import "github.com/gpuguard/gpuguard/internal/eviction"

// Exemption frees a pull from some of the limits of a [Budget]. The zero value frees it from none.
type Exemption struct {
	// Small is true for a pull that is no larger than the margin. It only must not cross a threshold.
	Small bool
	// Critical is true for the pull of a system-critical pod. It only must not fill the disk.
	Critical bool
}

// IsSmall reports whether a need is no larger than the margin, in bytes and in inodes, on every filesystem.
func IsSmall(need Need, budgets []Budget) bool {
	for _, budget := range budgets {
		item := need.On(budget.Usage.Device)
		if item.Bytes > budget.Margin || (budget.Usage.Inodes > 0 && item.Inodes > budget.InodeMargin()) {
			return false
		}
	}
	return true
}

// Apply returns the budgets with the limits that remain for an exempt pull.
func (e Exemption) Apply(budgets []Budget) (relaxed []Budget) {
	for _, budget := range budgets {
		// A pull cannot cross a threshold that has been crossed already.
		if e.Critical || (e.Small && budget.Usage.Available < budget.Thresholds.Bytes.Value) {
			budget.Thresholds.Bytes = eviction.Level{Source: "a full disk"}
		}
		if e.Critical || (e.Small && budget.Usage.InodesFree < budget.Thresholds.Inodes.Value) {
			budget.Thresholds.Inodes = eviction.Level{Source: "a full disk"}
		}
		if e.Small {
			budget.Margin = 0
		}
		relaxed = append(relaxed, budget)
	}
	return relaxed
}
