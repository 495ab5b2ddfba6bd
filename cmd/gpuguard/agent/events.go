package agent

import (
	"context"
	"maps"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/printable"
)

const (
	// maxBacklogEntries is how many of the latest journal entries the agent turns into Events when it starts.
	maxBacklogEntries    = outboxSize / 2
	journalRetryInterval = 2 * time.Second
)

// publishEvents follows the journal until ctx ends, and creates an Event for each entry that a pod's
// owner should see. It does so immediately, because the journal is lost with the disk when a spot
// instance is reclaimed. It also passes each new entry to the stop log and to the metrics.
func (a *agent) publishEvents(ctx context.Context) {
	changed := watchDir(ctx, paths.Journal)
	tail, opened := openJournalTail(ctx)
	if !opened {
		return
	}
	defer tail.Close()

	limiter := pullEventLimiter{}
	a.queueBacklog(ctx, limiter)
	for {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
		entries, err := tail.Next()
		if err != nil {
			log.G(ctx).WithError(err).Error("cannot read the journal")
		}
		for _, entry := range entries {
			a.stops.observe(entry)
			a.metrics.Count(entry)
			event, ok := eventFor(entry)
			if !ok {
				continue
			}
			if limiter.allow(entry) {
				log.G(ctx).WithFields(log.Fields{"pod": event.Pod.String(), "reason": event.Reason}).Info(event.Message)
				a.outbox.add(ctx, event)
			}
		}
	}
}

// openJournalTail tries to follow the journal until that succeeds. It returns false if ctx ends first.
func openJournalTail(ctx context.Context) (*journal.Tail, bool) {
	for attempt := 0; ; attempt++ {
		tail, err := journal.Journal(paths.Journal).Tail()
		if err == nil {
			return tail, true
		}
		if attempt == 0 {
			log.G(ctx).WithError(err).Error("cannot open the journal; pods get no Events until it can be opened")
		}
		if !clock.Sleep(ctx, journalRetryInterval) {
			return nil, false
		}
	}
}

// queueBacklog queues the Events for recent journal entries, which may have been written while no agent
// was running or just before a power failure. An Event that already exists is not created a second time.
func (a *agent) queueBacklog(ctx context.Context, limiter pullEventLimiter) {
	entries, err := journal.Journal(paths.Journal).Since(time.Now().Add(-maxEventAge))
	if err != nil {
		log.G(ctx).WithError(err).Error("cannot read the journal")
	}
	for _, entry := range entries[max(len(entries)-maxBacklogEntries, 0):] {
		event, ok := eventFor(entry)
		if !ok {
			continue
		}
		if limiter.allow(entry) {
			a.backlog.add(ctx, event)
		}
	}
}

func (a *agent) createEvent(ctx context.Context, event kubeapi.Event) error {
	client, err := a.kubeClient()
	if err != nil {
		return err
	}
	return client.CreateEvent(ctx, event)
}

// pullEventInterval is the minimum time between two PullRefused Events, or two PullCancelled Events,
// for one pod. Kubelet keeps retrying a failed pull, and each retry adds a journal entry.
const pullEventInterval = 5 * time.Minute

// pullEventLimiter limits the rate of Events for refused and cancelled pulls. It has the time of the
// last such Event of each kind for each pod. It is not safe for concurrent use.
type pullEventLimiter map[pullEventKey]time.Time

type pullEventKey struct {
	podUID string
	kind   journal.Kind
}

// allow reports whether to send an Event for entry. If it allows the Event for a refused or
// cancelled pull, it starts a new interval.
func (l pullEventLimiter) allow(entry journal.Entry) bool {
	if entry.Kind != journal.KindPullRefused && entry.Kind != journal.KindPullCancelled {
		return true
	}
	maps.DeleteFunc(l, func(_ pullEventKey, sent time.Time) bool { return entry.Time.Sub(sent) >= pullEventInterval })
	key := pullEventKey{podUID: entry.Pod.UID, kind: entry.Kind}
	if _, sentRecently := l[key]; sentRecently {
		return false
	}
	l[key] = entry.Time
	return true
}

// eventFor returns the Event for a journal entry. It returns false if the entry gets no Event,
// for example because it is an ordinary stop or belongs to no pod.
func eventFor(entry journal.Entry) (kubeapi.Event, bool) {
	event := kubeapi.Event{Pod: entry.Pod, Time: entry.Time, Message: printable.String(entry.Message)}
	event.Reason, event.Warning = eventReason(entry)
	if entry.Kind == journal.KindStop && hasKnownCause(entry) {
		event.Message = journal.Explain(entry.Cause, entry.Detail) + ": " + event.Message
	}
	if entry.Container != "" {
		event.Message = "Container " + entry.Container + ": " + event.Message
	}
	return event, event.Reason != "" && entry.Pod.UID != ""
}

// eventReason returns the reason of the entry's Event, and whether the Event's type is Warning.
// The reason is empty if the entry gets no Event.
func eventReason(entry journal.Entry) (reason string, warning bool) {
	switch entry.Kind {
	case journal.KindStop:
		if !hasKnownCause(entry) {
			return "", false
		}
		return "StoppingUnderPressure", true
	case journal.KindExplained:
		return "StopExplained", true
	case journal.KindOOM:
		return "OOMKill", true
	case journal.KindNotice:
		return "NodeNotice", true
	case journal.KindSignal:
		return "CheckpointSignal", len(entry.Signalled) == 0
	case journal.KindHold:
		return "CheckpointHold", false
	case journal.KindDone:
		return "CheckpointDone", false
	case journal.KindExit:
		return exitEventReason(entry)
	case journal.KindDrained:
		return "EvictedForNotice", false
	case journal.KindDrainBlocked:
		return "EvictionBlocked", true
	case journal.KindTimeout:
		return "CheckpointTimeout", true
	case journal.KindStartRefused:
		return "StartRefused", true
	case journal.KindPullRefused:
		return "PullRefused", true
	case journal.KindPullCancelled:
		return "PullCancelled", true
	case journal.KindEvictedForReschedule:
		return "HandedBack", true
	case journal.KindAudit:
		return "Audit", true
	default:
		return "", false
	}
}

// exitEventReason gives an Event to an exit that ends a save, so that the owner can tell it from a power cut.
func exitEventReason(entry journal.Entry) (reason string, warning bool) {
	switch {
	case entry.Save == nil:
		return "", false
	case entry.Save.Outcome == journal.SaveExited:
		return "CheckpointDone", false
	default:
		return "CheckpointFailed", true
	}
}

func hasKnownCause(entry journal.Entry) bool {
	return entry.Cause != journal.CauseUnknown && entry.Cause != ""
}
