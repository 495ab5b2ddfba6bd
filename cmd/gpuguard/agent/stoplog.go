package agent

import (
	"maps"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/internal/journal"
)

// stopLog remembers which containers have lately been asked to stop.
type stopLog struct {
	mu    sync.Mutex
	stops map[stoppedContainer]time.Time
}

type stoppedContainer struct{ uid, name string }

func (l *stopLog) note(entry journal.Entry) {
	if entry.Kind != journal.KindStop {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stops == nil {
		l.stops = map[stoppedContainer]time.Time{}
	}
	maps.DeleteFunc(l.stops, func(_ stoppedContainer, at time.Time) bool { return time.Since(at) > longestStop })
	l.stops[stoppedContainer{entry.Pod.UID, entry.Container}] = entry.Time
}

func (l *stopLog) of(uid string) map[string]time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	stopped := map[string]time.Time{}
	for c, at := range l.stops {
		if c.uid == uid {
			stopped[c.name] = at
		}
	}
	return stopped
}

func (l *stopLog) forget(uid, name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.stops, stoppedContainer{uid, name})
}
