package reserve

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/bench"
)

// BenchmarkTenTimesTheLayers compares the gate's CPU time for a pull of 10 new layers and a pull of 100.
// A ratio of 10 means that the time grows linearly.
func BenchmarkTenTimesTheLayers(b *testing.B) {
	n, gate := connectToGate(b)
	sampler := func(layerCount int) func() time.Duration {
		name := fmt.Sprint("layers", layerCount)
		require.NoError(b, n.PushImage(name, randomLayers(b, layerCount)...))
		return func() time.Duration {
			resetImages(b, n, gate)
			before := cpuTime(b, n.Gate)
			require.NoError(b, pull(b, gate, name))
			return cpuTime(b, n.Gate) - before
		}
	}
	bench.Compare(b, sampler(10), sampler(100))
}
