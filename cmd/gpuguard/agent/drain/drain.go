// Package drain evicts the pods under the shim when the node has a notice,
// so that their controllers replace them while the node is still there.
package drain

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

const (
	// stepInterval is how often the pods are examined before a deadline. It also lets the shims send their signals first.
	stepInterval = 500 * time.Millisecond
	// slowStepInterval applies before a notice is imminent and after its deadline. A notice can stand for days.
	slowStepInterval = 2 * time.Second
	// listLifetime is how long a list of the node's pods is used.
	listLifetime = 5 * time.Second
	callTimeout  = 3 * time.Second
)

// Cluster is the part of the API server that the drain uses.
type Cluster interface {
	NodePods(ctx context.Context, only *workload.Pod) ([]corev1.Pod, error)
	Evict(ctx context.Context, pod workload.Pod) error
}

// Env is what a [Drainer] needs from the agent.
type Env struct {
	Notices notice.Store
	// Mode returns the drain's mode for a notice.
	Mode func(context.Context, notice.Notice) config.Drain
	// Pods returns the status of each shim's pod.
	Pods    func(context.Context) []*api.PodStatusResponse
	Cluster func() (Cluster, error)
	// Cordon cordons the node if an active notice requires that.
	Cordon func(context.Context)
	Record func(context.Context, journal.Entry)
	// Evicted is called after each eviction.
	Evicted func(context.Context, workload.Pod, notice.Notice)
}

// Drainer evicts pods for the node's notices.
type Drainer struct {
	env Env

	// earlyMu guards early. No other lock is taken and no I/O is done while it is held.
	earlyMu sync.Mutex
	// early is a notice that has become active before it was imminent.
	early notice.Key

	// stepMu guards the fields below. It is held during the calls to the shims and to the API server.
	stepMu sync.Mutex
	// present has the value of situation.present for each notice.
	present map[notice.Key]map[string]bool
	// progress has the state of each pod, by UID.
	progress map[string]*progress
	listedAt time.Time
	// listFailing keeps a series of failures from being logged more than once.
	listFailing bool
}

// progress is the state of one pod's drain.
type progress struct {
	candidate

	evicted     bool
	nextAttempt time.Time
	// failureReported keeps a series of refusals from being reported more than once.
	failureReported bool
}

// New returns a drainer that has not acted on any notice.
func New(env Env) *Drainer { return &Drainer{env: env} }

// Run drains the node for each notice until ctx ends. changed receives a value when the stored notices may have changed.
func (d *Drainer) Run(ctx context.Context, changed <-chan struct{}) {
	for ctx.Err() == nil {
		standing := d.standingNotices()
		if len(standing) == 0 {
			// This step forgets the pods of an earlier notice.
			d.step(ctx)
			select {
			case <-ctx.Done():
			case <-changed:
			}
			continue
		}
		interval := slowStepInterval
		if slices.ContainsFunc(standing, func(n notice.Notice) bool { return n.Imminent(time.Now()) && time.Now().Before(n.Deadline) }) {
			interval = stepInterval
		}
		if clock.Sleep(ctx, interval) {
			d.step(ctx)
		}
	}
}

// standingNotices returns the notices that have a deadline and have not expired, with the earliest deadline first.
func (d *Drainer) standingNotices() []notice.Notice {
	// The error is ignored because the shims log a notice that cannot be read.
	notices, _ := d.env.Notices.ListActive(time.Now())
	notices = slices.DeleteFunc(notices, notice.Notice.IsWarning)
	slices.SortFunc(notices, func(a, b notice.Notice) int { return a.Deadline.Compare(b.Deadline) })
	return notices
}

// ActiveNotices returns the notices that are imminent or have already cost a pod its run, with the earliest deadline first.
func (d *Drainer) ActiveNotices() []notice.Notice {
	standing := d.standingNotices()
	d.earlyMu.Lock()
	defer d.earlyMu.Unlock()
	return slices.DeleteFunc(standing, func(n notice.Notice) bool { return !n.Imminent(time.Now()) && n.Key() != d.early })
}

// activate makes a notice active before it is imminent. A long timeout or a long grace period requires that.
func (d *Drainer) activate(n notice.Notice) {
	if !n.Imminent(time.Now()) {
		d.earlyMu.Lock()
		defer d.earlyMu.Unlock()
		d.early = n.Key()
	}
}

// Interrupted evicts the pods that are due, after a notice has interrupted a workload. It reports whether the
// workload's pod has been evicted. If kubelet learns that before the exit, it does not restart the container.
// source is the source of the notice that the workload is under.
func (d *Drainer) Interrupted(ctx context.Context, pod workload.Pod, source string) (evicted bool) {
	for _, n := range d.standingNotices() {
		if n.Source == source {
			d.activate(n)
		}
	}
	d.step(ctx)

	d.stepMu.Lock()
	defer d.stepMu.Unlock()
	return d.progress[pod.UID] != nil && d.progress[pod.UID].evicted
}

// step evicts the pods whose eviction is due.
func (d *Drainer) step(ctx context.Context) {
	d.stepMu.Lock()
	defer d.stepMu.Unlock()
	active := d.ActiveNotices()
	// A firm notice counts before it is active, because a pod's grace period can be longer than notice.Lead.
	notices := slices.DeleteFunc(d.standingNotices(), func(n notice.Notice) bool {
		return d.env.Mode(ctx, n) == config.DrainOff || (!isFirm(n) && !slices.Contains(active, n))
	})
	if len(notices) == 0 {
		d.present, d.progress = nil, nil
		return
	}
	d.readShims(ctx)
	situations := d.situations(ctx, notices, active)
	cluster, err := d.env.Cluster()
	if err == nil {
		err = d.readPods(ctx, cluster)
	}
	if err != nil && !d.listFailing {
		log.G(ctx).WithError(err).Warn("cannot list the node's pods to evict them; retrying")
	}
	d.listFailing = err != nil
	if cluster != nil {
		d.evictDuePods(ctx, cluster, situations)
	}
}

// readShims brings the shims' part of d.progress up to date.
func (d *Drainer) readShims(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	current := map[string]*progress{}
	for _, status := range d.env.Pods(ctx) {
		uid := status.GetPod().GetUid()
		if uid == "" {
			continue
		}
		p := d.progress[uid]
		if p == nil {
			p = &progress{}
			d.listedAt = time.Time{}
		}
		p.shim = status
		if slices.ContainsFunc(status.GetContainers(), (*api.PodStatusResponse_Container).GetSaving) {
			p.quietSince = time.Time{}
		} else if p.quietSince.IsZero() {
			p.quietSince = time.Now()
		}
		current[uid] = p
	}
	d.progress = current
}

// readPods brings the API server's part of d.progress up to date, unless the last list is recent.
func (d *Drainer) readPods(ctx context.Context, cluster Cluster) error {
	if len(d.progress) == 0 || time.Since(d.listedAt) < listLifetime {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pods, err := cluster.NodePods(ctx, nil)
	if err != nil {
		return err
	}
	d.listedAt = time.Now()
	for _, pod := range pods {
		if p := d.progress[string(pod.UID)]; p != nil {
			p.pod = &pod
		}
	}
	return nil
}

func (d *Drainer) situations(ctx context.Context, notices, active []notice.Notice) (situations []situation) {
	present := map[notice.Key]map[string]bool{}
	for _, n := range notices {
		key := n.Key()
		present[key] = d.present[key]
		if present[key] == nil {
			present[key] = map[string]bool{}
			for uid := range d.progress {
				present[key][uid] = true
			}
		}
		situations = append(situations, situation{
			notice:  n,
			active:  slices.Contains(active, n),
			mode:    d.env.Mode(ctx, n),
			now:     time.Now(),
			present: present[key],
		})
	}
	d.present = present
	return situations
}
