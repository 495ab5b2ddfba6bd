package gate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/storage/api"
)

const (
	// podPeriod is how often the gate checks that a pull's pod is still there.
	podPeriod = 2 * time.Second
	// Progress Events come at growing intervals, up to this.
	maxProgressPeriod = 10 * time.Minute
)

// followPod notices when a pull's pod has gone, and until then tells the pod of a long pull's progress.
func (a *Admission) followPod(ctx context.Context, p *pull) {
	if !p.fromAPI || p.layout == nil {
		return
	}
	period := p.config.Reserve.ProgressAfter.Duration
	for next := time.Now().Add(period); clock.Sleep(ctx, podPeriod); {
		pods, known := a.nodePods(ctx, p.layout, &p.pod)
		// Under a wrong name for the node, every pod would look gone.
		if known && a.nodeKnown.Load() && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return string(pod.UID) == p.pod.UID && !kubeapi.IsLeaving(&pod) }) {
			a.followAbandonedPull(ctx, p)
			return
		}
		if period > 0 && time.Now().After(next) && len(p.need) > 0 {
			var progress api.Pull
			a.tracker.locked(func() { progress = describePull(p) })
			go a.emit(ctx, p, kubeapi.Event{Reason: "PullProgress", Message: fmt.Sprintf("pulling image %q: %s", p.image, progress.DescribeProgress())})
			period = min(2*period, max(period, maxProgressPeriod))
			next = time.Now().Add(period)
		}
	}
}

// followAbandonedPull lets a pull whose pod has gone continue, because the pod's replacement usually needs the
// same image. It cancels the pull if a pod that needs other images is waiting in kubelet's queue.
func (a *Admission) followAbandonedPull(ctx context.Context, p *pull) {
	a.tracker.locked(func() { p.abandoned = true })
	// A pod whose images are on the node looks queued for a moment, so a pod must be seen twice.
	var previous []string
	for clock.Sleep(ctx, podPeriod) {
		queued := a.queuedPods(ctx, p.layout, p)
		stillQueued := func(pod corev1.Pod) bool {
			uid := runtimeUID(&pod)
			return slices.Contains(queued, uid) && slices.Contains(previous, uid) && !kubeapi.IsLeaving(&pod) &&
				!slices.Contains(imagesOf(&pod), normalizeImage(p.image))
		}
		if len(queued) > 0 {
			if pods, _ := a.nodePods(ctx, p.layout, nil); slices.ContainsFunc(pods, stillQueued) {
				a.stop(ctx, p, &stop{why: podDeleted})
				return
			}
		}
		previous = queued
	}
}

// emit sends an Event that is of no use in the journal.
func (a *Admission) emit(ctx context.Context, p *pull, event kubeapi.Event) {
	cluster := a.Cluster(ctx, p.config)
	if cluster == nil || !p.fromAPI {
		return
	}
	event.Pod, event.Time = p.pod, time.Now()
	if err := cluster.CreateEvent(ctx, event); err != nil && ctx.Err() == nil {
		log.G(ctx).WithError(err).Warn("cannot send an Event")
	}
}
