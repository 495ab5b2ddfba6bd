package agent

import (
	"cmp"
	"context"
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
	// causeTimeout is how long the agent waits for the cause of a stop, in addition to the pod's
	// grace period. It is longer than the shim can hold back SIGKILL, because kubelet reports
	// its reason only after every container has stopped.
	causeTimeout = 3 * time.Minute
	// maxGracePeriod is the longest grace period that is added to causeTimeout.
	maxGracePeriod = time.Hour

	// The interval between two reads of the pod starts at minCausePollInterval, and grows by
	// the time already waited divided by causePollBackoffDivisor.
	minCausePollInterval    = time.Second
	maxCausePollInterval    = 10 * time.Second
	causePollBackoffDivisor = 10
)

// PodStopping tells a shim what the API server says about a pod's stop, and records the cause in
// the background. It reads the pod on every call: a cache could lag behind kubelet, and make a
// forced deletion look like an eviction.
func (a *agent) PodStopping(ctx context.Context, request *api.Pod) (*api.PodStoppingResponse, error) {
	pod := request.Workload()
	return kubeapi.CallWithContext(ctx, func() (*api.PodStoppingResponse, error) {
		// This uses a.ctx because the cause must be recorded even if the shim's call times out.
		apiPod, status, err := a.readStopStatus(a.ctx, pod)
		if err != nil {
			log.G(a.ctx).WithError(err).WithField("pod", pod.String()).
				Warn("cannot ask the API server why the pod is stopping")
		}
		go a.recordStopCause(a.ctx, pod, apiPod, status)

		reply := &api.PodStoppingResponse{
			Deletion:  status.deletion,
			Cause:     string(status.cause),
			Detail:    string(status.detail),
			Statement: status.message,
		}
		if apiPod != nil {
			reply.Delayed = containersWithPreStopHook(apiPod)
			reply.Probed = containersWithProbe(apiPod)
			reply.Restarting = kubeapi.IsRestartingAllContainers(apiPod)
			reply.StorageLimits = describeStorageLimits(apiPod)
		}
		return reply, err
	})
}

// readStopStatus reads the pod from the API server and classifies its stop. The returned pod is nil
// if the pod is gone or cannot be read, or if the API server's pod of that name has another UID.
func (a *agent) readStopStatus(ctx context.Context, pod workload.Pod) (*corev1.Pod, stopStatus, error) {
	client, err := a.kubeClient()
	if err != nil {
		return nil, stopStatus{final: true}, err
	}
	apiPod, err := client.Pod(ctx, pod)
	if isPodGone(err) {
		return nil, classifyTermination(pod, nil), nil
	}
	if err != nil {
		return nil, stopStatus{}, err
	}
	status := a.attributeToNotice(classifyTermination(pod, apiPod))
	if string(apiPod.UID) != pod.UID {
		return nil, status, nil
	}
	return apiPod, status, nil
}

// isPodGone reports whether an error from reading a pod means that the pod has been deleted.
func isPodGone(err error) bool {
	if apierrors.IsNotFound(err) {
		return true
	}
	// The Node authorizer answers Forbidden for a pod that is no longer bound to the node.
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "no relationship found")
}

// recordStopCause writes the cause of the pod's stop to the journal, once for the whole pod.
// If status is not final, it first waits for kubelet to report the cause.
func (a *agent) recordStopCause(ctx context.Context, pod workload.Pod, podAtStop *corev1.Pod, status stopStatus) {
	if !status.final {
		key := claimKey{task: taskAwaitCause, podUID: pod.UID}
		if !a.claims.tryClaim(key) {
			return
		}
		defer a.claims.release(key)

		status = a.awaitCause(ctx, pod, podAtStop)
		if status.cause == journal.CauseDeletion {
			// The pod was deleted after the stop began, so the deletion did not cause the stop.
			return
		}
	}

	if status.cause == "" {
		return
	}
	task := taskRecordCause
	if status.cause == journal.CauseNotice {
		task = taskRecordNotice
	}
	if !a.claims.tryClaim(claimKey{task: task, podUID: pod.UID}) {
		return
	}
	a.journalQueue.Add(ctx, journal.Entry{
		Kind:    journal.KindCause,
		Pod:     pod,
		Cause:   status.cause,
		Detail:  status.detail,
		Message: status.message,
	})
}

// awaitCause polls the pod until its stop status is final, and records the probe failures that it
// finds meanwhile. After a timeout it returns an empty status, so the journal has only what the shim
// measured on the node. podAtStop is the pod when the stop began, or nil if it could not be read.
func (a *agent) awaitCause(ctx context.Context, pod workload.Pod, podAtStop *corev1.Pod) stopStatus {
	timeout := causeTimeout + cappedGracePeriod(podAtStop)
	start := time.Now()
	for time.Since(start) < timeout {
		interval := min(minCausePollInterval+time.Since(start)/causePollBackoffDivisor, maxCausePollInterval)
		if !clock.Sleep(ctx, interval) {
			return stopStatus{}
		}

		apiPod, status, _ := a.readStopStatus(ctx, pod)
		if apiPod != nil && status.cause == "" {
			failed := containersWithFailedProbe(cmp.Or(podAtStop, apiPod), apiPod, a.stops.stopTimes(pod.UID))
			a.recordProbeFailures(ctx, pod, failed)
			probesExplainAllStops := len(failed) > 0 && len(a.stops.stopTimes(pod.UID)) == 0
			if probesExplainAllStops {
				status.final = true
			}
		}
		if status.final {
			return status
		}
	}
	return stopStatus{}
}

// cappedGracePeriod returns the pod's termination grace period, up to maxGracePeriod. It returns 0 for a nil pod.
func cappedGracePeriod(pod *corev1.Pod) time.Duration {
	if pod == nil || pod.Spec.TerminationGracePeriodSeconds == nil {
		return 0
	}
	seconds := min(*pod.Spec.TerminationGracePeriodSeconds, int64(maxGracePeriod.Seconds()))
	return time.Duration(seconds) * time.Second
}

// recordProbeFailures writes a probe failure to the journal for each container. It removes the
// container from the stop log, so that the same stop is not recorded again.
func (a *agent) recordProbeFailures(ctx context.Context, pod workload.Pod, containers []string) {
	for _, name := range containers {
		a.stops.remove(pod.UID, name)
		a.journalQueue.Add(ctx, journal.Entry{
			Kind:      journal.KindCause,
			Pod:       pod,
			Container: name,
			Cause:     journal.CauseProbeFailure,
			Message:   "kubelet stopped the container, which has a probe, and states no cause for the pod",
		})
	}
}
