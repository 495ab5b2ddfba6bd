package agent

import (
	"context"
	"maps"
	"strings"
	"time"

	"github.com/containerd/log"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
)

const (
	// causeWait outlasts the longest hold: kubelet states its reason only once
	// every container has stopped.
	causeWait = 3 * time.Minute
	causePoll = time.Second
)

// PodStopping reads the pod afresh. A cache could lag behind kubelet, and make
// a forced deletion look like an eviction.
func (a *agent) PodStopping(ctx context.Context, request *api.Pod) (*api.PodStoppingResponse, error) {
	pod := request.Workload()
	type answer struct {
		verdict verdict
		err     error
	}
	answered := make(chan answer, 1)
	// The cause is still wanted when the shim can wait no longer.
	go func() {
		v, err := a.examine(a.ctx, pod)
		answered <- answer{v, err}
		if err != nil {
			log.G(a.ctx).WithError(err).WithField("pod", pod.String()).Warn("cannot ask the API server why the pod is stopping")
		}
		a.explain(a.ctx, pod, v)
	}()
	select {
	case got := <-answered:
		return &api.PodStoppingResponse{Deletion: got.verdict.deletion}, got.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (a *agent) examine(ctx context.Context, pod workload.Pod) (verdict, error) {
	client, err := a.kube()
	if err != nil {
		return verdict{final: true}, err
	}
	current, err := client.Pod(ctx, pod)
	// The Node authorizer forbids a pod that is no longer bound to the node.
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) && strings.Contains(err.Error(), "no relationship found") {
		return judge(pod, nil), nil
	}
	if err != nil {
		return verdict{}, err
	}
	return judge(pod, current), nil
}

// explain journals the cause, waiting for kubelet to state it if need be.
func (a *agent) explain(ctx context.Context, pod workload.Pod, v verdict) {
	if !v.final {
		if !a.claim("await " + pod.UID) {
			return
		}
		// A timeout leaves the node's own evidence as the only word.
		_ = wait.PollUntilContextTimeout(ctx, causePoll, causeWait, false, func(ctx context.Context) (bool, error) {
			v, _ = a.examine(ctx, pod)
			return v.final, nil
		})
		// This deletion came after the stop, so it did not cause it.
		if v.cause == journal.CauseDeletion {
			return
		}
	}
	if v.cause == "" || !a.claim("record "+pod.UID) {
		return
	}
	entry := journal.Entry{Kind: journal.KindCause, Pod: pod, Cause: v.cause, Message: v.message}
	if err := journal.Journal(paths.Journal).Append(entry); err != nil {
		log.G(ctx).WithError(err).WithFields(log.Fields{"pod": pod.String(), "entry": v.message}).Error("cannot write to the journal")
	}
}

// claim lets one of a pod's containers do what the pod needs only once.
func (a *agent) claim(task string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.claimed, func(_ string, at time.Time) bool { return time.Since(at) > causeWait })
	if _, taken := a.claimed[task]; taken {
		return false
	}
	a.claimed[task] = time.Now()
	return true
}
