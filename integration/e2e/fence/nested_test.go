package fence

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

var allGPUs = []int{0, 1, 2, 3}

func TestNestedDockerIncident(t *testing.T) {
	n := suite.Node(t)
	for name, ci := range map[string]incident.CIPod{
		"1 GPU, dockerd in the runner":  {GPUs: 1},
		"2 GPUs, dockerd in the runner": {GPUs: 2},
		"1 GPU, dockerd in a sidecar":   {GPUs: 1, Sidecar: true},
		"2 GPUs, dockerd in a sidecar":  {GPUs: 2, Sidecar: true},
		"the host's cgroups mounted":    {GPUs: 1, HostCgroups: true},
	} {
		t.Run(name, func(t *testing.T) {
			stock, err := incident.NestedDocker(t.Context(), n, node.Stock, ci)
			require.NoError(t, err)
			require.Equal(t, allGPUs, stock.Opened, "the fault, on the stock runtime")
			require.Equal(t, allGPUs, stock.OpenedAfterMknod)

			guarded, err := incident.NestedDocker(t.Context(), n, node.Guarded, ci)
			require.NoError(t, err)
			require.Len(t, guarded.Allocated, ci.GPUs)
			assert.Equal(t, guarded.Allocated, guarded.Present)
			assert.Equal(t, guarded.Allocated, guarded.Opened)
			assert.Equal(t, guarded.Allocated, guarded.OpenedAfterMknod)
			assert.True(t, guarded.InPodCgroup)
		})
	}
}
