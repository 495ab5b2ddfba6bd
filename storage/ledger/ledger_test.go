package ledger

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

// fixedNode has two disks. Each has room for 300 bytes; only the first counts inodes.
type fixedNode struct{ landed map[Key]int64 }

func (n fixedNode) Unwritten(_ context.Context, need Need) (Need, error) {
	left := Need{}
	for key, item := range need {
		item.Bytes -= n.landed[key]
		left[key] = item
	}
	return left, nil
}

func (fixedNode) Budgets() ([]Budget, error) {
	limits := eviction.FilesystemThresholds{Bytes: eviction.Level{Value: 150, Source: "bytes"}, Inodes: eviction.Level{Value: 5, Source: "inodes"}}
	return []Budget{
		{eviction.FilesystemUsage{Path: "/a", Device: 0, Available: 460, Inodes: 100, InodesFree: 25}, limits, 10},
		{eviction.FilesystemUsage{Path: "/b", Device: 1, Available: 460}, limits, 10},
	}, nil
}

func blob(name string, bytes int64) Need { return Need{{Digest: name}: {Bytes: bytes}} }

func TestVerdicts(t *testing.T) {
	for name, c := range map[string]struct {
		need Need
		want string
	}{
		"to the byte":    {need: blob("x", 300)},
		"a byte over":    {blob("x", 301), "needed 301 B, free 460 B, eviction threshold 150 B (bytes), margin 10 B; 1 B must be freed on /a"},
		"two disks":      {need: Need{{Digest: "x"}: {Bytes: 300}, {Digest: "y"}: {Device: 1, Bytes: 300, Inodes: 1e6}}},
		"the other disk": {Need{{Digest: "y"}: {Device: 1, Bytes: 400}}, "needed 400 B, free 460 B, eviction threshold 150 B (bytes), margin 10 B; 100 B must be freed on /b"},
		"inodes":         {Need{{Digest: "x"}: {Inodes: 30}}, "needed 30 inodes, free 25 inodes, eviction threshold 5 inodes (inodes); 10 inodes must be freed on /a"},
	} {
		_, _, err := new(Ledger).Admit(t.Context(), fixedNode{}, Claim{Need: c.need})
		if c.want == "" {
			assert.NoError(t, err, name)
		} else {
			assert.EqualError(t, err, c.want, name)
		}
	}
}

func TestReservations(t *testing.T) {
	var ledger Ledger
	_, releaseFirst, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err)
	_, releaseTwin, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err, "a shared layer counts once")
	releaseFirst()
	_, _, err = ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("y", 200)})
	require.ErrorContains(t, err, "reserved for other pulls 200 B", "the twin still holds it")

	_, release, err := ledger.Admit(t.Context(), fixedNode{landed: map[Key]int64{{Digest: "x"}: 100}}, Claim{Need: blob("y", 200)})
	require.NoError(t, err, "what has landed is no longer reserved")
	release()
	releaseTwin()
	_, _, err = ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("y", 300)})
	require.NoError(t, err)
}

func TestConcurrentPullsNeverGetTheSameBytes(t *testing.T) {
	var (
		ledger   Ledger
		pulls    sync.WaitGroup
		admitted atomic.Int32
	)
	for i := range 50 {
		pulls.Go(func() {
			if _, _, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob(strconv.Itoa(i), 100)}); err == nil {
				admitted.Add(1)
			}
		})
	}
	pulls.Wait()
	assert.EqualValues(t, 3, admitted.Load())
}

// sizedNode is a disk of 1000 bytes, with room for 300.
type sizedNode struct{ fixedNode }

func (n sizedNode) Budgets() ([]Budget, error) {
	budgets, err := n.fixedNode.Budgets()
	budgets[0].Usage.Capacity = 1000
	return budgets, err
}

func TestClaims(t *testing.T) {
	unused := func(bytes int64) func(context.Context) Need {
		return func(context.Context) Need { return blob("old", bytes) }
	}
	const figures = ", free 460 B, eviction threshold 150 B (bytes), margin 10 B"
	for name, c := range map[string]struct {
		claim  Claim
		credit bool
		want   string
	}{
		"with its request":   {claim: Claim{Need: blob("x", 100), Requests: Requests{Own: 150, Others: 50}}},
		"not with it":        {claim: Claim{Need: blob("x", 100), Requests: Requests{Own: 201}}, want: "needed 100 B" + figures + ", the pod's unwritten ephemeral-storage request 201 B; 1 B must be freed on /a"},
		"not with others'":   {claim: Claim{Need: blob("x", 100), Requests: Requests{Others: 900}}, want: "needed 100 B" + figures + ", other pods' unwritten requests 900 B; 700 B must be freed on /a"},
		"requests elsewhere": {claim: Claim{Need: blob("x", 300), Requests: Requests{Device: 1, Own: 900}}},
		"no image to add":    {claim: Claim{Requests: Requests{Own: 900}}},
		"no removal needed":  {claim: Claim{Need: blob("x", 300), Reclaimable: unused(100)}},
		"after removal":      {claim: Claim{Need: blob("x", 400), Reclaimable: unused(100)}, credit: true},
		"not even then":      {claim: Claim{Need: blob("x", 401), Reclaimable: unused(100)}, want: "needed 401 B" + figures + "; 101 B must be freed on /a, and removing unused images would free only 100 B"},
		"never":              {claim: Claim{Need: blob("x", 841), Reclaimable: unused(1000)}, want: "needed 841 B" + figures + "; it can never fit on this node, where /a holds 1 kB in all"},
	} {
		grant, _, err := new(Ledger).Admit(t.Context(), sizedNode{}, c.claim)
		if assert.Equal(t, c.credit, grant.NeedsImageGC, name); c.want == "" {
			assert.NoError(t, err, name)
		} else {
			assert.EqualError(t, err, c.want, name)
		}
	}
}

func TestASharedLayerCountsAtItsLargestSize(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 10)})
	require.NoError(t, err)
	_, _, err = ledger.Admit(t.Context(), fixedNode{}, Claim{Need: Union(blob("x", 300), blob("y", 1))})
	require.ErrorContains(t, err, "1 B must be freed")
	_, _, err = ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 301)})
	require.ErrorContains(t, err, "1 B must be freed", "a pull that understates a layer lets no other in with it")
}

func TestCreditGoesWithASharedLayer(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 400), Reclaimable: func(context.Context) Need { return blob("old", 100) }})
	require.NoError(t, err)
	twin, _, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 400)})
	require.NoError(t, err)
	assert.True(t, twin.NeedsImageGC)
}

func TestARequestCountsBesideAnImageThatIsOnItsWay(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err)
	_, _, err = ledger.Admit(t.Context(), fixedNode{}, Claim{Need: blob("x", 200), Requests: Requests{Own: 101}})
	require.ErrorContains(t, err, "1 B must be freed")
}
