package drain

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

// retryInterval is the pause after an eviction has been refused or has failed.
const retryInterval = 2 * time.Second

// evictDuePods evicts the pods in parallel. The caller holds stepMu.
func (d *Drainer) evictDuePods(ctx context.Context, cluster Cluster, situations []situation) {
	// The cordon comes first, so that no replacement is scheduled on this node.
	cordon := sync.OnceFunc(func() { d.env.Cordon(ctx) })

	var evictions sync.WaitGroup
	for _, p := range d.progress {
		if p.pod == nil || p.evicted || time.Now().Before(p.nextAttempt) {
			continue
		}
		i := slices.IndexFunc(situations, func(s situation) bool { return s.evictionDue(p.candidate) })
		if i < 0 {
			continue
		}
		d.activate(situations[i].notice)
		evictions.Go(func() {
			cordon()
			d.evict(ctx, cluster, p, situations[i])
		})
	}
	evictions.Wait()
}

func (d *Drainer) evict(ctx context.Context, cluster Cluster, p *progress, s situation) {
	pod := p.shim.GetPod().Workload()
	evicted, err := d.evictIfStillDue(ctx, cluster, p, s)
	p.nextAttempt = time.Now().Add(retryInterval)
	switch {
	case evicted:
		p.evicted = true
		d.env.Record(ctx, journal.Entry{
			Kind:    journal.KindDrained,
			Pod:     pod,
			Cause:   journal.CauseNotice,
			Detail:  s.notice.Detail,
			Message: fmt.Sprintf("evicted the pod so that it is replaced on another node, for the notice from %s", s.notice.Source),
		})
		d.env.Evicted(ctx, pod, s.notice)
	case err == nil || p.failureReported:
	case apierrors.IsTooManyRequests(err):
		p.failureReported = true
		d.env.Record(ctx, journal.Entry{Kind: journal.KindDrainBlocked, Pod: pod, Message: "cannot evict the pod yet: " + err.Error()})
	default:
		log.G(ctx).WithError(err).WithField("pod", pod.String()).Warn("cannot evict the pod; retrying")
	}
}

// evictIfStillDue reads the pod again first, because another program may be draining the node too.
// It also reads the notices again, because the notice may have ended while the API server was slow.
func (d *Drainer) evictIfStillDue(ctx context.Context, cluster Cluster, p *progress, s situation) (evicted bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pod := p.shim.GetPod().Workload()
	current, err := cluster.NodePods(ctx, &pod)
	if err != nil || len(current) == 0 || current[0].UID != p.pod.UID {
		return false, err
	}
	p.pod = &current[0]
	stillActive := slices.Contains(d.ActiveNotices(), s.notice)
	if !stillActive || !s.evictionDue(p.candidate) {
		return false, nil
	}
	return kubeapi.CallWithContext(ctx, func() (bool, error) {
		err := cluster.Evict(ctx, pod)
		return err == nil, err
	})
}
