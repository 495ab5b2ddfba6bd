package agent

import (
	"cmp"
	"context"
	"maps"
	"strings"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
)

const (
	// causeWait outlasts the longest hold: kubelet states its reason only once
	// every container has stopped.
	causeWait = 3 * time.Minute
	// longestStop bounds that wait for a pod with a long grace period.
	longestStop = time.Hour
	// The pod is read more seldom as the wait goes on.
	causePoll    = time.Second
	maxCausePoll = 10 * time.Second
)

// PodStopping reads the pod afresh. A cache could lag behind kubelet, and make
// a forced deletion look like an eviction.
func (a *agent) PodStopping(ctx context.Context, request *api.Pod) (*api.PodStoppingResponse, error) {
	pod := request.Workload()
	return kubeapi.CallWithContext(ctx, func() (*api.PodStoppingResponse, error) {
		// The cause is still wanted when the shim can wait no longer.
		current, v, err := a.readStopStatus(a.ctx, pod)
		if err != nil {
			log.G(a.ctx).WithError(err).WithField("pod", pod.String()).Warn("cannot ask the API server why the pod is stopping")
		}
		go a.recordStopCause(a.ctx, pod, current, v)
		reply := &api.PodStoppingResponse{Deletion: v.deletion, Cause: string(v.cause), Detail: string(v.detail), Statement: v.message}
		if current != nil {
			reply.Delayed, reply.StorageLimits = containersWithPreStopHook(current), storageLimits(current)
		}
		return reply, err
	})
}

// PodInterrupted gives the pod the condition that a Job's podFailurePolicy looks for.
func (a *agent) PodInterrupted(ctx context.Context, request *api.PodInterruptedRequest) (*api.PodInterruptedResponse, error) {
	return kubeapi.CallWithContext(ctx, func() (*api.PodInterruptedResponse, error) {
		client, err := a.kubeClient()
		if err == nil {
			err = client.MarkDisrupted(a.ctx, request.GetPod().Workload(), request.GetMessage())
		}
		return &api.PodInterruptedResponse{}, err
	})
}

// readStopStatus returns no pod if it is gone, or cannot be read.
func (a *agent) readStopStatus(ctx context.Context, pod workload.Pod) (*corev1.Pod, stopStatus, error) {
	client, err := a.kubeClient()
	if err != nil {
		return nil, stopStatus{final: true}, err
	}
	current, err := client.Pod(ctx, pod)
	// The Node authorizer forbids a pod that is no longer bound to the node.
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) && strings.Contains(err.Error(), "no relationship found") {
		return nil, classifyTermination(pod, nil), nil
	}
	if err != nil {
		return nil, stopStatus{}, err
	}
	v := classifyTermination(pod, current)
	if string(current.UID) != pod.UID {
		current = nil
	}
	return current, v, nil
}

// recordStopCause journals the cause, waiting for kubelet to state it if need be.
func (a *agent) recordStopCause(ctx context.Context, pod workload.Pod, current *corev1.Pod, v stopStatus) {
	if !v.final {
		if !a.claim("await " + pod.UID) {
			return
		}
		defer a.unclaim("await " + pod.UID)
		// This deletion came after the stop, so it did not cause it.
		if v = a.awaitCause(ctx, pod, current); v.cause == journal.CauseDeletion {
			return
		}
	}
	if v.cause != "" && a.claim("record "+pod.UID) {
		a.journalQueue.Add(ctx, journal.Entry{Kind: journal.KindCause, Pod: pod, Cause: v.cause, Detail: v.detail, Message: v.message})
	}
}

// awaitCause journals failed probes on its way. A timeout leaves the node's own evidence as the only word.
func (a *agent) awaitCause(ctx context.Context, pod workload.Pod, first *corev1.Pod) stopStatus {
	patience := causeWait
	if first != nil && first.Spec.TerminationGracePeriodSeconds != nil {
		patience += time.Duration(min(*first.Spec.TerminationGracePeriodSeconds, int64(longestStop.Seconds()))) * time.Second
	}
	for began := time.Now(); time.Since(began) < patience; {
		if !clock.Sleep(ctx, min(causePoll+time.Since(began)/10, maxCausePoll)) {
			return stopStatus{}
		}

		current, v, _ := a.readStopStatus(ctx, pod)
		if current != nil && v.cause == "" {
			failed := failedProbes(cmp.Or(first, current), current, a.stops.of(pod.UID))
			for _, name := range failed {
				a.stops.forget(pod.UID, name)
				a.journalQueue.Add(ctx, journal.Entry{
					Kind: journal.KindCause, Pod: pod, Container: name, Cause: journal.CauseProbeFailure,
					Message: "kubelet stopped the container, which has a probe, and states no cause for the pod",
				})
			}
			v.final = v.final || len(failed) > 0 && len(a.stops.of(pod.UID)) == 0
		}
		if v.final {
			return v
		}
	}
	return stopStatus{}
}

// claim lets one of a pod's containers do what the pod needs only once.
func (a *agent) claim(task string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.claimed, func(_ string, at time.Time) bool { return time.Since(at) > causeWait+longestStop })
	if _, taken := a.claimed[task]; taken {
		return false
	}
	a.claimed[task] = time.Now()
	return true
}

func (a *agent) unclaim(task string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.claimed, task)
}
