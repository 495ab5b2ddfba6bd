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

// fakeNode has two filesystems. Each has 300 bytes available for pulls, and only the first has a limit on inodes.
type fakeNode struct {
	// written has the bytes of each item that are already on disk.
	written map[Key]int64
	// capacity is the size of the first filesystem. If it is 0, the capacity is not checked.
	capacity int64
}

func (n fakeNode) Unwritten(_ context.Context, need Need) (Need, error) {
	unwritten := Need{}
	for key, item := range need {
		item.Bytes -= n.written[key]
		unwritten[key] = item
	}
	return unwritten, nil
}

func (n fakeNode) Budgets() ([]Budget, error) {
	thresholds := eviction.FilesystemThresholds{
		Bytes:  eviction.Level{Value: 150, Source: "bytes"},
		Inodes: eviction.Level{Value: 5, Source: "inodes"},
	}
	first := eviction.FilesystemUsage{Path: "/a", Device: 0, Capacity: n.capacity, Available: 460, Inodes: 100, InodesFree: 25}
	second := eviction.FilesystemUsage{Path: "/b", Device: 1, Available: 460}
	return []Budget{
		{Usage: first, Thresholds: thresholds, Margin: 10},
		{Usage: second, Thresholds: thresholds, Margin: 10},
	}, nil
}

// byteFigures is the part of a shortfall's message that describes the bytes of a fakeNode.
const byteFigures = ", free 460 B, eviction threshold 150 B (bytes), margin 10 B"

// blob returns the need of one blob on the first filesystem.
func blob(name string, bytes int64) Need {
	return Need{{Digest: name}: {Bytes: bytes}}
}

// unusedImages returns a Claim.Reclaimable that frees the given bytes on the first filesystem.
func unusedImages(bytes int64) func(context.Context) Need {
	return func(context.Context) Need { return blob("old", bytes) }
}

func TestAdmitChecksBytesAndInodesOnEachFilesystem(t *testing.T) {
	tests := map[string]struct {
		need    Need
		wantErr string
	}{
		"fits exactly": {
			need: blob("x", 300),
		},
		"one byte too large": {
			need:    blob("x", 301),
			wantErr: "needed 301 B" + byteFigures + "; 1 B must be freed on /a",
		},
		"fits on both filesystems": {
			need: Need{
				{Digest: "x"}: {Bytes: 300},
				{Digest: "y"}: {Device: 1, Bytes: 300, Inodes: 1e6},
			},
		},
		"too large for the second filesystem": {
			need:    Need{{Digest: "y"}: {Device: 1, Bytes: 400}},
			wantErr: "needed 400 B" + byteFigures + "; 100 B must be freed on /b",
		},
		"too many inodes": {
			need:    Need{{Digest: "x"}: {Inodes: 30}},
			wantErr: "needed 30 inodes, free 25 inodes, eviction threshold 5 inodes (inodes); 10 inodes must be freed on /a",
		},
	}
	for name, tc := range tests {
		_, _, err := new(Ledger).Admit(t.Context(), fakeNode{}, Claim{Need: tc.need})
		if tc.wantErr == "" {
			assert.NoError(t, err, name)
		} else {
			assert.EqualError(t, err, tc.wantErr, name)
		}
	}
}

func TestAdmitReservesSpaceUntilItIsWrittenOrReleased(t *testing.T) {
	var ledger Ledger
	_, releaseFirst, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err)
	_, releaseSecond, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err, "a shared layer counts once")

	releaseFirst()
	_, _, err = ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("y", 200)})
	require.ErrorContains(t, err, "reserved for other pulls 200 B", "the second pull still reserves the shared layer")

	halfWritten := fakeNode{written: map[Key]int64{{Digest: "x"}: 100}}
	_, release, err := ledger.Admit(t.Context(), halfWritten, Claim{Need: blob("y", 200)})
	require.NoError(t, err, "written bytes are no longer reserved")

	release()
	releaseSecond()
	_, _, err = ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("y", 300)})
	require.NoError(t, err)
}

func TestAdmitNeverGivesConcurrentPullsTheSameSpace(t *testing.T) {
	var (
		ledger   Ledger
		pulls    sync.WaitGroup
		admitted atomic.Int32
	)
	for i := range 50 {
		pulls.Go(func() {
			_, _, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob(strconv.Itoa(i), 100)})
			if err == nil {
				admitted.Add(1)
			}
		})
	}
	pulls.Wait()
	assert.EqualValues(t, 3, admitted.Load())
}

func TestAdmitCountsPodRequestsAndUnusedImages(t *testing.T) {
	tests := map[string]struct {
		claim       Claim
		wantImageGC bool
		wantErr     string
	}{
		"fits with the requests": {
			claim: Claim{Need: blob("x", 100), Requests: Requests{Own: 150, Others: 50}},
		},
		"does not fit with its pod's request": {
			claim:   Claim{Need: blob("x", 100), Requests: Requests{Own: 201}},
			wantErr: "needed 100 B" + byteFigures + ", the pod's unwritten ephemeral-storage request 201 B; 1 B must be freed on /a",
		},
		"does not fit with other pods' requests": {
			claim:   Claim{Need: blob("x", 100), Requests: Requests{Others: 900}},
			wantErr: "needed 100 B" + byteFigures + ", other pods' unwritten requests 900 B; 700 B must be freed on /a",
		},
		"requests are on another filesystem": {
			claim: Claim{Need: blob("x", 300), Requests: Requests{Device: 1, Own: 900}},
		},
		"the node already has the image": {
			claim: Claim{Requests: Requests{Own: 900}},
		},
		"fits without image GC": {
			claim: Claim{Need: blob("x", 300), Reclaimable: unusedImages(100)},
		},
		"fits after image GC": {
			claim:       Claim{Need: blob("x", 400), Reclaimable: unusedImages(100)},
			wantImageGC: true,
		},
		"does not fit after image GC": {
			claim:   Claim{Need: blob("x", 401), Reclaimable: unusedImages(100)},
			wantErr: "needed 401 B" + byteFigures + "; 101 B must be freed on /a, and removing unused images would free only 100 B",
		},
		"can never fit": {
			claim:   Claim{Need: blob("x", 841), Reclaimable: unusedImages(1000)},
			wantErr: "needed 841 B" + byteFigures + "; it can never fit on this node, where /a holds 1 kB in all",
		},
	}
	for name, tc := range tests {
		decision, _, err := new(Ledger).Admit(t.Context(), fakeNode{capacity: 1000}, tc.claim)
		assert.Equal(t, tc.wantImageGC, decision.NeedsImageGC, name)
		if tc.wantErr == "" {
			assert.NoError(t, err, name)
		} else {
			assert.EqualError(t, err, tc.wantErr, name)
		}
	}
}

func TestAdmitCountsASharedLayerAtItsLargestSize(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 10)})
	require.NoError(t, err)

	_, _, err = ledger.Admit(t.Context(), fakeNode{}, Claim{Need: Union(blob("x", 300), blob("y", 1))})
	require.ErrorContains(t, err, "1 B must be freed")
	_, _, err = ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 301)})
	require.ErrorContains(t, err, "1 B must be freed", "the first pull's low estimate must not apply to later pulls")
}

func TestAdmitNeedsImageGCForALayerThatAnotherPullNeedsGCFor(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 400), Reclaimable: unusedImages(100)})
	require.NoError(t, err)

	second, _, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 400)})
	require.NoError(t, err)
	assert.True(t, second.NeedsImageGC)
}

func TestAdmitChecksThePodRequestWhenAnotherPullReservedTheImage(t *testing.T) {
	var ledger Ledger
	_, _, err := ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 200)})
	require.NoError(t, err)

	_, _, err = ledger.Admit(t.Context(), fakeNode{}, Claim{Need: blob("x", 200), Requests: Requests{Own: 101}})
	require.ErrorContains(t, err, "1 B must be freed")
}
