package gate

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

func plannedPull(image string, layers ...estimate.Layer) *pull {
	p := newPull(&cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}, config.Default())
	p.plan, p.cancel = estimate.Plan{Digest: "sha256:0", Layers: layers}, func(error) {}
	return p
}

func prepared(t *testing.T) *Admission {
	t.Helper()
	a := &Admission{}
	a.prepare(t.Context())
	return a
}

func TestAdmitLowersTheHeadroomOfEarlierPullsPermanently(t *testing.T) {
	f := newPullTracker()
	first, later := plannedPull("first"), plannedPull("later")
	for p, bytes := range map[*pull]int64{first: 500, later: 20} {
		p.decision.Headroom = map[eviction.FilesystemID]ledger.Item{0: {Bytes: bytes}}
	}
	for _, p := range []*pull{first, later} {
		f.add(p)
		f.admit(p)
	}
	f.remove(later)
	spare, _ := f.headroom(first, resource{})
	assert.EqualValues(t, 20, spare)
}

func TestExceededEstimateIgnoresSmallErrors(t *testing.T) {
	key := ledger.Key{Snapshot: true}
	need, s := ledger.Need{key: {Bytes: 1000}}, &stop{margin: 100}
	assert.False(t, s.exceededEstimate(imagestore.UsageByKey{key: {Bytes: 1020}}, need))
	assert.True(t, s.exceededEstimate(imagestore.UsageByKey{key: {Bytes: 1050}}, need))
}

func TestALazyLayerIsReservedInFullOrNotAtAll(t *testing.T) {
	size := estimate.Footprint{Bytes: 30}
	layers := []estimate.Layer{{Blob: "a", ChainID: "a", Download: 10, Snapshot: size, Least: size, Lazy: true}}
	assert.EqualValues(t, 40, new(storageLayout).need(layers, false).On(0).Bytes)
	assert.Empty(t, new(storageLayout).leastNeed(layers))
	assert.True(t, plannedPull("lazy", layers...).sizeUnknown())
}

func TestTheStallTimeoutDoubles(t *testing.T) {
	a := prepared(t)
	var minutes []float64
	for range 5 {
		minutes = append(minutes, a.stallTimeout(plannedPull("slow")).Minutes())
		a.stopStalled(t.Context(), plannedPull("slow"))
	}
	assert.Equal(t, []float64{1, 2, 4, 8, 8}, minutes)
	assert.Equal(t, time.Minute, a.stallTimeout(plannedPull("other")))
}

func TestAnImageThatIsBeingRemovedIsNotReportedToBeThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := prepared(t)
		a.removal.image, a.removal.done = "going", make(chan struct{})
		assert.True(t, a.imageAskedFor(t.Context(), "other"))
		stays := make(chan bool, 1)
		go func() { stays <- a.imageAskedFor(context.WithoutCancel(t.Context()), "going") }()
		synctest.Wait()
		assert.Empty(t, stays, "the answer waits")
		close(a.removal.done)
		assert.False(t, <-stays)
	})
}
