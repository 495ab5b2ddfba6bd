package agent

import (
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// stopStatus is what the API server's copy of a pod says about the pod's stop.
type stopStatus struct {
	deletion api.PodStoppingResponse_Deletion
	// cause is empty until Kubernetes reports a cause.
	cause   journal.Cause
	detail  journal.Detail
	message string
	// final is true if reading the pod again would give no more information.
	final bool
}

// classification is the cause and the detail that the journal records for a stop.
type classification struct {
	cause  journal.Cause
	detail journal.Detail
}

// detailsByReason has the status reasons that are enough to identify a disruption, whatever the message is.
var detailsByReason = map[string]journal.Detail{
	corev1.PodReasonPreemptionByScheduler: journal.DetailSchedulerPreemption,
	"EvictionByEvictionAPI":               journal.DetailDrain,
	"DeletionByTaintManager":              journal.DetailTaint,
	"DeletionByDeviceTaintManager":        journal.DetailTaint,
	"DeadlineExceeded":                    journal.DetailDeadline,
}

// kubeletMessages classifies the stops that kubelet decides on. Kubelet uses the same
// reasons, such as "Evicted" and "TerminationByKubelet", for different causes.
// Only kubelet's message tells those causes apart.
var kubeletMessages = []struct {
	phrase string
	classification
}{
	{"low on resource: memory", classification{cause: journal.CauseMemoryPressure}},
	{"low on resource: ephemeral-storage", classification{cause: journal.CauseDiskPressure}},
	{"low on resource: inodes", classification{journal.CauseDiskPressure, journal.DetailInodes}},
	{"low on resource: pids", classification{journal.CauseDisruption, journal.DetailPIDPressure}},
	{"Pod ephemeral local storage usage exceeds", classification{cause: journal.CauseStorageLimit}},
	{"exceeded its local ephemeral storage limit", classification{cause: journal.CauseStorageLimit}},
	{"Usage of EmptyDir volume", classification{cause: journal.CauseStorageLimit}},
	{"imminent node shutdown", classification{journal.CauseDisruption, journal.DetailNodeShutdown}},
	{"Preempted in order to admit critical pod", classification{journal.CauseDisruption, journal.DetailKubeletPreemption}},
}

// statusReason is the reason and the message that Kubernetes put in a pod's status.
type statusReason struct {
	reason  string
	message string
}

// statusReasonOf returns why Kubernetes stopped the pod, if the pod's status says so.
func statusReasonOf(pod *corev1.Pod) (statusReason, bool) {
	if pod.Status.Reason != "" {
		return statusReason{pod.Status.Reason, pod.Status.Message}, true
	}
	// An evicted pod whose containers exit 0 has a DisruptionTarget condition, but no status.reason.
	for _, condition := range pod.Status.Conditions {
		if kubeapi.IsKubernetesDisruption(condition) {
			return statusReason{condition.Reason, condition.Message}, true
		}
	}
	return statusReason{}, false
}

func (s statusReason) classify() classification {
	if detail, known := detailsByReason[s.reason]; known {
		return classification{journal.CauseDisruption, detail}
	}
	for _, known := range kubeletMessages {
		if strings.Contains(s.message, known.phrase) {
			return known.classification
		}
	}
	return classification{cause: journal.CauseDisruption}
}

// String returns the sentence for the journal. It is for people, and no code reads it.
func (s statusReason) String() string {
	return "Kubernetes says " + s.reason + ": " + strings.TrimSpace(s.message)
}

// classifyTermination returns the stop status of pod. apiPod is the API server's pod with the same
// namespace and name, or nil if there is no such pod.
func classifyTermination(pod workload.Pod, apiPod *corev1.Pod) stopStatus {
	// The mirror pod of a static pod has a different UID, and does not show whether the static pod was removed.
	if apiPod != nil && apiPod.Annotations[corev1.MirrorPodAnnotationKey] != "" {
		return stopStatus{final: true}
	}
	if apiPod == nil || string(apiPod.UID) != pod.UID {
		return stopStatus{
			deletion: api.PodStoppingResponse_DELETION_REQUESTED,
			cause:    journal.CauseDeletion,
			message:  "the pod is gone from the API server",
			final:    true,
		}
	}

	status := stopStatus{deletion: api.PodStoppingResponse_DELETION_NOT_REQUESTED}
	if apiPod.DeletionTimestamp != nil {
		status.deletion = api.PodStoppingResponse_DELETION_REQUESTED
		status.cause = journal.CauseDeletion
		status.message = "the pod is being deleted"
	}
	if reason, found := statusReasonOf(apiPod); found {
		class := reason.classify()
		status.cause = class.cause
		status.detail = class.detail
		status.message = reason.String()
	}
	status.final = status.cause != "" || kubeapi.HasEnded(apiPod)
	return status
}
