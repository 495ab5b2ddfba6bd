// Package history is what the gate remembers across its restarts: the real sizes
// of layers, when each image was last asked for, and which pods it handed back.
// The gate works without any of it, so a damaged file or a full disk stops nothing.
package history

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const (
	// maxRecords bounds each kind of record. The oldest go first.
	maxRecords = 2048
	// saveDelay gathers the changes of one pod's start into one write.
	saveDelay = time.Second
	// handBackPeriod is how long a controller's count of pods stands.
	evictionCountPeriod = 24 * time.Hour
)

// Size is what a layer took on this node.
type Size struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
	// Whole is unset if the pull was cancelled first, so that the layer is at least this large.
	Whole bool      `json:"whole"`
	Time  time.Time `json:"time"`
}

type evictionCount struct {
	Count uint      `json:"count"`
	First time.Time `json:"first"`
}

type records struct {
	Layers    map[string]Size          `json:"layers"`
	Images    map[string]time.Time     `json:"images"`
	Evictions map[string]evictionCount `json:"handedBack"`
	// Lost is when the file was found damaged. Any image may have been asked for just before.
	Lost time.Time `json:"lost,omitzero"`
}

// History is safe for concurrent use.
type History struct {
	path    string
	changed chan struct{}

	mu      sync.Mutex
	records records
}

// Open reads the history in a file. With no path it is kept in memory only.
func Open(ctx context.Context, path string) *History {
	h := &History{path: path, changed: make(chan struct{}, 1)}
	stored, err := statefile.Load[records](path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warn("starting with no history of pulls")
		stored.Lost = time.Now()
		h.changed <- struct{}{}
	}
	h.records = records{Layers: map[string]Size{}, Images: map[string]time.Time{}, Evictions: map[string]evictionCount{}, Lost: stored.Lost}
	maps.Copy(h.records.Layers, stored.Layers)
	maps.Copy(h.records.Images, stored.Images)
	maps.Copy(h.records.Evictions, stored.Evictions)
	return h
}

// SaveLoop saves the changes in the background, until ctx ends.
func (h *History) SaveLoop(ctx context.Context) {
	for failing := false; h.path != ""; {
		if !failing {
			select {
			case <-h.changed:
			case <-ctx.Done():
			}
		}
		clock.Sleep(ctx, saveDelay)
		last := ctx.Err() != nil
		err := statefile.Save(h.path, h.snapshot())
		if err != nil && !failing {
			log.G(ctx).WithError(err).Warn("cannot save the history of pulls; trying on")
		}
		if failing = err != nil; last {
			return
		}
	}
}

func (h *History) snapshot() records {
	h.mu.Lock()
	defer h.mu.Unlock()
	r := h.records
	r.Layers, r.Images, r.Evictions = maps.Clone(r.Layers), maps.Clone(r.Images), maps.Clone(r.Evictions)
	return r
}

func (h *History) update(edit func(*records)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit(&h.records)
	trim(h.records.Layers, func(s Size) time.Time { return s.Time })
	trim(h.records.Images, func(t time.Time) time.Time { return t })
	trim(h.records.Evictions, func(b evictionCount) time.Time { return b.First })
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

func trim[V any](all map[string]V, timeOf func(V) time.Time) {
	if len(all) <= maxRecords {
		return
	}
	keys := slices.SortedFunc(maps.Keys(all), func(a, b string) int { return timeOf(all[a]).Compare(timeOf(all[b])) })
	for _, key := range keys[:len(keys)-maxRecords*9/10] {
		delete(all, key)
	}
}

// Size returns what is known of a layer's size.
func (h *History) Size(layer string) (Size, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	size, known := h.records.Layers[layer]
	return size, known
}

// Measured records a layer's size, unless more is known already.
func (h *History) Measured(layer string, size Size) {
	h.update(func(r *records) {
		known := r.Layers[layer]
		if !size.Whole {
			size.Bytes, size.Inodes = max(size.Bytes, known.Bytes), max(size.Inodes, known.Inodes)
		}
		r.Layers[layer] = size
	})
}

// Used records that an image was asked for, or is in use.
func (h *History) Used(imageID string, at time.Time) {
	h.update(func(r *records) { r.Images[imageID] = at })
}

// LastUsed returns the zero time for an image that was never seen.
func (h *History) LastUsed(imageID string) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	if at, known := h.records.Images[imageID]; known {
		return at
	}
	return h.records.Lost
}

// CountEviction counts one more pod of a controller, unless it has had limit of them in a day.
func (h *History) CountEviction(controllerUID string, limit uint, now time.Time) (count uint, allowed bool) {
	h.update(func(r *records) {
		record := r.Evictions[controllerUID]
		if now.Sub(record.First) > evictionCountPeriod {
			record = evictionCount{First: now}
		}
		if allowed = record.Count < limit; allowed {
			record.Count++
			r.Evictions[controllerUID] = record
		}
		count = record.Count
	})
	return count, allowed
}
