package agent

import (
	"maps"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/internal/journal"
)

// stopLog records which containers were recently asked to stop, and when. The zero value is an empty log.
type stopLog struct {
	// mu guards stops. No other lock is taken, and no slow work is done, while it is held.
	mu    sync.Mutex
	stops map[containerKey]time.Time
}

type containerKey struct {
	podUID string
	name   string
}

// observe records entry if it is the stop of a container, and then also removes stops older than maxGracePeriod.
func (l *stopLog) observe(entry journal.Entry) {
	if entry.Kind != journal.KindStop {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stops == nil {
		l.stops = map[containerKey]time.Time{}
	}
	maps.DeleteFunc(l.stops, func(_ containerKey, stopTime time.Time) bool {
		return time.Since(stopTime) > maxGracePeriod
	})
	l.stops[containerKey{podUID: entry.Pod.UID, name: entry.Container}] = entry.Time
}

// stopTimes returns the recorded stops of a pod, by container name.
func (l *stopLog) stopTimes(podUID string) map[string]time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	times := map[string]time.Time{}
	for container, stopTime := range l.stops {
		if container.podUID == podUID {
			times[container.name] = stopTime
		}
	}
	return times
}

func (l *stopLog) remove(podUID, container string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.stops, containerKey{podUID: podUID, name: container})
}
