// Package bench has helpers for benchmarks that compare two implementations in the same run.
package bench

import (
	"cmp"
	"math"
	"slices"
	"testing"
	"time"
)

// Compare measures a baseline and a candidate in pairs, after one warm-up call of each. The two take
// turns to go first, so that other load on the machine affects both equally. Compare reports the medians
// of the baseline, the difference and the ratio, and the margins of error of the last two.
func Compare(b *testing.B, baseline, candidate func() time.Duration) {
	b.Helper()
	baseline()
	candidate()

	var baselines, differences, ratios []float64
	for b.Loop() {
		var baselineTime, candidateTime time.Duration
		if len(baselines)%2 == 0 {
			baselineTime = baseline()
			candidateTime = candidate()
		} else {
			candidateTime = candidate()
			baselineTime = baseline()
		}
		baselines = append(baselines, Milliseconds(baselineTime))
		differences = append(differences, Milliseconds(candidateTime-baselineTime))
		ratios = append(ratios, float64(candidateTime)/float64(baselineTime))
	}

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(Quantile(baselines, 0.5), "base-ms")
	b.ReportMetric(Quantile(differences, 0.5), "added-ms")
	b.ReportMetric(marginOfError(differences), "added-±ms")
	ReportRatio(b, "ratio", ratios)
}

// ReportRatio reports the median of the ratios, and its margin of error.
func ReportRatio(b *testing.B, unit string, ratios []float64) {
	b.Helper()
	b.ReportMetric(Quantile(ratios, 0.5), unit)
	b.ReportMetric(marginOfError(ratios), unit+"-±")
}

// marginOfError returns half the width of the median's 95% confidence interval. The number of samples
// below the true median has a binomial distribution, which gives the quantiles that bound the interval.
func marginOfError(samples []float64) float64 {
	const zScore95 = 1.96
	offset := zScore95 * 0.5 / math.Sqrt(float64(len(samples)))
	return (Quantile(samples, 0.5+offset) - Quantile(samples, 0.5-offset)) / 2
}

// Milliseconds converts a duration to milliseconds, the unit in which times are reported.
func Milliseconds(d time.Duration) float64 {
	return float64(d) / float64(time.Millisecond)
}

// Quantile returns the sample nearest to the quantile q: 0.5 gives the median.
// A q below 0 or above 1 gives the smallest or the largest sample.
func Quantile[T cmp.Ordered](samples []T, q float64) T {
	sorted := slices.Sorted(slices.Values(samples))
	q = min(max(q, 0), 1)
	index := int(math.Round(q * float64(len(samples)-1)))
	return sorted[index]
}

// Timed calls a function and returns how long it took.
func Timed(do func()) time.Duration {
	start := time.Now()
	do()
	return time.Since(start)
}
