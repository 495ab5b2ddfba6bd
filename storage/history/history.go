// Package history stores what the gate must know after a restart: the measured sizes of layers, the
// time at which each image was last used, and how many pods of each controller the gate has evicted.
// The gate works without these records, so a damaged file or a full disk is only logged.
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
	// maxRecords limits the number of records of each kind. When there are more, the oldest
	// records are deleted until recordsAfterTrim are left.
	maxRecords       = 2048
	recordsAfterTrim = maxRecords * 9 / 10
	// saveDelay is the time between a change and the write of the file, so that all changes from the start
	// of one pod are saved in one write. It is also the interval at which a failed write is retried.
	saveDelay = time.Second
	// evictionCountPeriod is the time after which a controller's count of evicted pods is reset.
	evictionCountPeriod = 24 * time.Hour
)

// Size is the measured size of an unpacked layer on this node.
type Size struct {
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
	// Complete is set if the layer was unpacked completely. Otherwise the pull was cancelled, and
	// the size is a lower bound.
	Complete bool `json:"whole"`
	// Time is when the size was measured.
	Time time.Time `json:"time"`
}

// evictionCount is the number of a controller's pods that the gate has evicted since First.
type evictionCount struct {
	Count uint      `json:"count"`
	First time.Time `json:"first"`
}

// records is the content of the history file.
type records struct {
	Layers map[string]Size `json:"layers"`
	// Images maps an image ID to the time of its last use.
	Images map[string]time.Time `json:"images"`
	// Evictions is keyed by the UID of the controller.
	Evictions map[string]evictionCount `json:"handedBack"`
	// Lost is the time at which the file was found to be damaged. Any image may have been used just before that time.
	Lost time.Time `json:"lost,omitzero"`
}

// History holds the records in memory. [History.SaveLoop] writes them to a file. It is safe for concurrent use.
type History struct {
	path string
	// changed has a value while there are changes that SaveLoop has not yet noticed.
	changed chan struct{}

	// mu guards records. No other lock is taken while it is held, and it is not held while the file is written.
	mu      sync.Mutex
	records records
}

// Open loads the history from a file. If path is empty, the history is kept only in memory.
func Open(ctx context.Context, path string) *History {
	h := &History{path: path, changed: make(chan struct{}, 1)}
	stored, err := statefile.Load[records](path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warn("cannot read the history of pulls; starting with an empty history")
		stored.Lost = time.Now()
		h.changed <- struct{}{}
	}

	// The stored maps can be nil, so they are copied into new maps.
	h.records = records{
		Layers:    map[string]Size{},
		Images:    map[string]time.Time{},
		Evictions: map[string]evictionCount{},
		Lost:      stored.Lost,
	}
	maps.Copy(h.records.Layers, stored.Layers)
	maps.Copy(h.records.Images, stored.Images)
	maps.Copy(h.records.Evictions, stored.Evictions)
	return h
}

// SaveLoop writes the file after each change, and retries failed writes. When ctx ends, it writes the
// file once more and returns. It returns immediately if the history has no file.
func (h *History) SaveLoop(ctx context.Context) {
	if h.path == "" {
		return
	}

	retrying := false
	for {
		if !retrying {
			select {
			case <-h.changed:
			case <-ctx.Done():
			}
		}
		clock.Sleep(ctx, saveDelay)

		// Check ctx before the save, so that the last save has every change that was made before ctx ended.
		stopping := ctx.Err() != nil
		err := statefile.Save(h.path, h.snapshot())
		if err != nil && !retrying {
			log.G(ctx).WithError(err).Warn("cannot save the history of pulls; retrying")
		}
		if stopping {
			return
		}
		retrying = err != nil
	}
}

// snapshot returns a copy of the records.
func (h *History) snapshot() records {
	h.mu.Lock()
	defer h.mu.Unlock()
	return records{
		Layers:    maps.Clone(h.records.Layers),
		Images:    maps.Clone(h.records.Images),
		Evictions: maps.Clone(h.records.Evictions),
		Lost:      h.records.Lost,
	}
}

// markChangedLocked must be called after each change. It enforces maxRecords and wakes SaveLoop.
func (h *History) markChangedLocked() {
	trim(h.records.Layers, func(size Size) time.Time { return size.Time })
	trim(h.records.Images, func(lastUsed time.Time) time.Time { return lastUsed })
	trim(h.records.Evictions, func(count evictionCount) time.Time { return count.First })
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// trim deletes the oldest entries of a map that has more than maxRecords entries.
func trim[V any](entries map[string]V, timeOf func(V) time.Time) {
	if len(entries) <= maxRecords {
		return
	}
	oldestFirst := slices.SortedFunc(maps.Keys(entries), func(a, b string) int {
		return timeOf(entries[a]).Compare(timeOf(entries[b]))
	})
	for _, key := range oldestFirst[:len(oldestFirst)-recordsAfterTrim] {
		delete(entries, key)
	}
}

// Size returns the recorded size of a layer, and false if there is none.
func (h *History) Size(layer string) (Size, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	size, found := h.records.Layers[layer]
	return size, found
}

// RecordSize records the size of a layer. A size that is only a lower bound never lowers the recorded bytes or inodes.
func (h *History) RecordSize(layer string, size Size) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !size.Complete {
		previous := h.records.Layers[layer]
		size.Bytes = max(size.Bytes, previous.Bytes)
		size.Inodes = max(size.Inodes, previous.Inodes)
	}
	h.records.Layers[layer] = size
	h.markChangedLocked()
}

// RecordUse records that kubelet requested an image, or that a container uses it.
func (h *History) RecordUse(imageID string, at time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.records.Images[imageID] = at
	h.markChangedLocked()
}

// LastUsed returns the time of an image's last use. For an image with no record, it returns the time at
// which the file was found to be damaged, or the zero time if that has never happened.
func (h *History) LastUsed(imageID string) time.Time {
	h.mu.Lock()
	defer h.mu.Unlock()
	if at, found := h.records.Images[imageID]; found {
		return at
	}
	return h.records.Lost
}

// CountEviction counts the eviction of one of a controller's pods, and returns the new count. If the controller
// has already had limit evictions in the current period of 24 hours, it counts nothing and allowed is false.
func (h *History) CountEviction(controllerUID string, limit uint, now time.Time) (count uint, allowed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	record := h.records.Evictions[controllerUID]
	if now.Sub(record.First) > evictionCountPeriod {
		record = evictionCount{First: now}
	}
	allowed = record.Count < limit
	if allowed {
		record.Count++
		h.records.Evictions[controllerUID] = record
	}
	h.markChangedLocked()
	return record.Count, allowed
}
