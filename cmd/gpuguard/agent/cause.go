package agent

import (
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// stopStatus is what the API server's copy of a pod says of its stop.
type stopStatus struct {
	deletion api.PodStoppingResponse_Deletion
	// cause is empty while Kubernetes has stated none.
	cause   journal.Cause
	detail  journal.Detail
	message string
	// final is set when looking again would tell no more.
	final bool
}

// classification is the cause and the detail that the journal records for a stop.
type classification struct {
	cause  journal.Cause
	detail journal.Detail
}

// detailsByReason has the reasons that identify a disruption without its message.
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
	reason, message string
}

// statusReasonOf returns why Kubernetes stopped the pod, if the pod's status says so.
func statusReasonOf(pod *corev1.Pod) (statusReason, bool) {
	if pod.Status.Reason != "" {
		return statusReason{pod.Status.Reason, pod.Status.Message}, true
	}
	// An evicted pod whose containers exit 0 has the condition, but no status.reason.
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

// classifyTermination reads current, which is nil if no pod has the name.
func classifyTermination(pod workload.Pod, current *corev1.Pod) stopStatus {
	// A static pod's mirror has a UID of its own, and says nothing of its removal.
	if current != nil && current.Annotations[corev1.MirrorPodAnnotationKey] != "" {
		return stopStatus{final: true}
	}
	if current == nil || string(current.UID) != pod.UID {
		return stopStatus{
			deletion: api.PodStoppingResponse_DELETION_REQUESTED,
			cause:    journal.CauseDeletion,
			message:  "the pod is gone from the API server",
			final:    true,
		}
	}
	v := stopStatus{deletion: api.PodStoppingResponse_DELETION_NOT_REQUESTED}
	if current.DeletionTimestamp != nil {
		v.deletion, v.cause, v.message = api.PodStoppingResponse_DELETION_REQUESTED, journal.CauseDeletion, "the pod is being deleted"
	}
	if stated, found := statusReasonOf(current); found {
		class := stated.classify()
		v.cause = class.cause
		v.detail = class.detail
		v.message = stated.String()
	}
	v.final = v.cause != "" || hasEnded(current)
	return v
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
