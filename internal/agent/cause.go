package agent

import (
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// verdict is what the API server's copy of a pod says of its stop.
type verdict struct {
	deletion api.PodStoppingResponse_Deletion
	// cause is empty while Kubernetes has stated none.
	cause   journal.Cause
	message string
	// final is set when looking again would tell no more.
	final bool
}

// evictionCauses sorts kubelet's messages, since all have the reason "Evicted".
var evictionCauses = []struct {
	phrase string
	cause  journal.Cause
}{
	{"low on resource: memory", journal.CauseMemoryPressure},
	{"low on resource: ephemeral-storage", journal.CauseDiskPressure},
	{"low on resource: inodes", journal.CauseDiskPressure},
	{"Pod ephemeral local storage usage exceeds", journal.CauseStorageLimit},
	{"exceeded its local ephemeral storage limit", journal.CauseStorageLimit},
	{"Usage of EmptyDir volume", journal.CauseStorageLimit},
}

// judge reads current, which is nil if no pod has the name.
func judge(pod workload.Pod, current *corev1.Pod) verdict {
	// A static pod's mirror has a UID of its own, and says nothing of its removal.
	if current != nil && current.Annotations[corev1.MirrorPodAnnotationKey] != "" {
		return verdict{final: true}
	}
	if current == nil || string(current.UID) != pod.UID {
		return verdict{
			deletion: api.PodStoppingResponse_DELETION_REQUESTED,
			cause:    journal.CauseDeletion,
			message:  "the pod is gone from the API server",
			final:    true,
		}
	}
	v := verdict{deletion: api.PodStoppingResponse_DELETION_NOT_REQUESTED}
	if current.DeletionTimestamp != nil {
		v.deletion, v.cause, v.message = api.PodStoppingResponse_DELETION_REQUESTED, journal.CauseDeletion, "the pod is being deleted"
	}
	for _, condition := range current.Status.Conditions {
		if condition.Type == corev1.DisruptionTarget && condition.Status == corev1.ConditionTrue {
			v.cause, v.message = journal.CauseDisruption, statement(condition.Reason, condition.Message)
		}
	}
	if status := current.Status; status.Reason != "" {
		v.cause, v.message = journal.CauseDisruption, statement(status.Reason, status.Message)
	}
	// An evicted pod whose containers exit 0 has the condition and no reason.
	for _, known := range evictionCauses {
		if strings.Contains(v.message, known.phrase) {
			v.cause = known.cause
		}
	}
	v.final = v.cause != "" || current.Status.Phase == corev1.PodSucceeded || current.Status.Phase == corev1.PodFailed
	return v
}

func statement(reason, message string) string {
	return "Kubernetes says " + reason + ": " + strings.TrimSpace(message)
}
