package admission

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestHugeImageIncident(t *testing.T) {
	n := suite.Node(t)
	stock, err := incident.HugeImage(t.Context(), n, node.Stock)
	require.NoError(t, err)
	require.GreaterOrEqual(t, stock.Downloaded, int64(incident.HugeImageSize), "the incident occurs on the stock runtime")
	require.True(t, stock.DiskPressure)
	require.Equal(t, stock.Neighbours, stock.Evicted)

	guarded, err := incident.HugeImage(t.Context(), n, node.Guarded)
	require.NoError(t, err)
	t.Log(guarded.Refusal)
	const wantRefusal = `does not fit on this node: needed 43\d(\.\d)? MB, free 5\d\d(\.\d)? MB, ` +
		`eviction threshold 14\d(\.\d)? MB \(imagefs.available<15%\)`
	assert.Regexp(t, wantRefusal, guarded.Refusal)
	assert.Less(t, guarded.Downloaded, int64(incident.HugeImageSize/100), "only a sample of the layer is read")
	assert.False(t, guarded.DiskPressure)
	assert.Zero(t, guarded.Evicted)
	assert.True(t, guarded.SmallPodRan)

	why := node.Must(t, node.Run, "gpuguard", "why", "default/huge-gpuguard")
	assert.Contains(t, why, "its image did not fit on the node")
	assert.Contains(t, why, "imagefs.available<15%")
}
