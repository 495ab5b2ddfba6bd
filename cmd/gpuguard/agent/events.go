package agent

import (
	"context"
	"maps"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// publishEvents sends what a pod's owner should know off the node as soon as
// it is in the journal, since a spot machine takes its disk with it.
func (a *agent) publishEvents(ctx context.Context) error {
	changed, err := watchDir(ctx, paths.Journal)
	if err != nil {
		return err
	}
	tail, err := journal.Journal(paths.Journal).Tail()
	if err != nil {
		return err
	}
	defer tail.Close()
	// What came while no agent ran, or just before a power cut. An Event that is there already is not made again.
	missed, err := journal.Journal(paths.Journal).Since(time.Now().Add(-maxEventAge))
	if err != nil {
		log.G(ctx).WithError(err).Error("cannot read the journal")
	}
	refusals := pullEventLimiter{}
	for _, entry := range missed[max(len(missed)-outboxSize/2, 0):] {
		if event, worthIt := eventFor(entry); worthIt && refusals.allow(entry) {
			a.backlog.add(ctx, event)
		}
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		}
		entries, err := tail.Next()
		if err != nil {
			log.G(ctx).WithError(err).Error("cannot read the journal")
		}
		for _, entry := range entries {
			a.stops.note(entry)
			a.metrics.Count(entry)
			if event, worthIt := eventFor(entry); worthIt && refusals.allow(entry) {
				log.G(ctx).WithFields(log.Fields{"pod": event.Pod.String(), "reason": event.Reason}).Info(event.Message)
				a.outbox.add(ctx, event)
			}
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

// pullEventInterval is the least time between two Events of a pod's pull, which kubelet keeps retrying.
const pullEventInterval = 5 * time.Minute

// pullEventLimiter has the time of the last Event of each pod's refusals.
type pullEventLimiter map[string]time.Time

func (l pullEventLimiter) allow(entry journal.Entry) bool {
	if entry.Kind != journal.KindPullRefused && entry.Kind != journal.KindPullCancelled {
		return true
	}
	maps.DeleteFunc(l, func(_ string, sent time.Time) bool { return entry.Time.Sub(sent) >= pullEventInterval })
	key := entry.Pod.UID + " " + string(entry.Kind)
	if _, repeated := l[key]; repeated {
		return false
	}
	l[key] = entry.Time
	return true
}

// eventFor leaves out ordinary stops.
func eventFor(entry journal.Entry) (kubeapi.Event, bool) {
	event := kubeapi.Event{Pod: entry.Pod, Time: entry.Time, Message: printable.String(entry.Message)}
	switch entry.Kind {
	case journal.KindStop:
		if entry.Cause != journal.CauseUnknown && entry.Cause != "" {
			event.Reason, event.Warning, event.Message = "StoppingUnderPressure", true, journal.Explain(entry.Cause, entry.Detail)+": "+event.Message
		}
	case journal.KindExplained:
		event.Reason, event.Warning = "StopExplained", true
	case journal.KindOOM:
		event.Reason, event.Warning = "OOMKill", true
	case journal.KindNotice:
		event.Reason, event.Warning = "NodeNotice", true
	case journal.KindSignal:
		event.Reason, event.Warning = "CheckpointSignal", len(entry.Signalled) == 0
	case journal.KindHold:
		event.Reason = "CheckpointHold"
	case journal.KindDone:
		event.Reason = "CheckpointDone"
	case journal.KindTimeout:
		event.Reason, event.Warning = "CheckpointTimeout", true
	case journal.KindStartRefused:
		event.Reason, event.Warning = "StartRefused", true
	case journal.KindPullRefused:
		event.Reason, event.Warning = "PullRefused", true
	case journal.KindPullCancelled:
		event.Reason, event.Warning = "PullCancelled", true
	case journal.KindEvictedForReschedule:
		event.Reason, event.Warning = "HandedBack", true
	case journal.KindAudit:
		event.Reason, event.Warning = "Audit", true
	default:
	}
	if entry.Container != "" {
		event.Message = "Container " + entry.Container + ": " + event.Message
	}
	return event, event.Reason != "" && entry.Pod.UID != ""
}
