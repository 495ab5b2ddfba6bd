package agent

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
)

func disruptionConditions(reason, message string) []corev1.PodCondition {
	return []corev1.PodCondition{{
		Type:    corev1.DisruptionTarget,
		Status:  corev1.ConditionTrue,
		Reason:  reason,
		Message: message,
	}}
}

func TestClassifyTermination(t *testing.T) {
	const (
		deleted    = api.PodStoppingResponse_DELETION_REQUESTED
		notDeleted = api.PodStoppingResponse_DELETION_NOT_REQUESTED
	)
	for name, tc := range map[string]struct {
		edit func(*corev1.Pod)
		want stopStatus
	}{
		"no cause reported yet": {
			edit: func(*corev1.Pod) {},
			want: stopStatus{deletion: notDeleted},
		},
		"ended": {
			edit: func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed },
			want: stopStatus{deletion: notDeleted, final: true},
		},
		"deleted": {
			edit: func(p *corev1.Pod) { p.DeletionTimestamp = &metav1.Time{} },
			want: stopStatus{deletion: deleted, cause: journal.CauseDeletion, final: true},
		},
		"replaced": {
			edit: func(p *corev1.Pod) { p.UID = "another" },
			want: stopStatus{deletion: deleted, cause: journal.CauseDeletion, final: true},
		},
		"static": {
			edit: func(p *corev1.Pod) {
				p.UID = "mirror"
				p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "uid"}
			},
			want: stopStatus{deletion: api.PodStoppingResponse_DELETION_UNKNOWN, final: true},
		},
		"preempted": {
			edit: func(p *corev1.Pod) {
				p.DeletionTimestamp = &metav1.Time{}
				p.Status.Conditions = disruptionConditions("PreemptionByScheduler", "")
			},
			want: stopStatus{deletion: deleted, cause: journal.CauseDisruption, final: true},
		},
		"evicted for memory": {
			edit: func(p *corev1.Pod) {
				p.Status.Reason = "Evicted"
				p.Status.Message = "The node was low on resource: memory."
			},
			want: stopStatus{deletion: notDeleted, cause: journal.CauseMemoryPressure, final: true},
		},
		"evicted, and exited 0": {
			edit: func(p *corev1.Pod) {
				const message = "The node was low on resource: ephemeral-storage."
				p.Status.Conditions = disruptionConditions("TerminationByKubelet", message)
			},
			want: stopStatus{deletion: notDeleted, cause: journal.CauseDiskPressure, final: true},
		},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "uid"}}
		tc.edit(pod)
		got := classifyTermination(workload.Pod{UID: "uid"}, pod)
		assert.Equal(t, tc.want.deletion, got.deletion, name)
		assert.Equal(t, tc.want.cause, got.cause, name)
		assert.Equal(t, tc.want.final, got.final, name)
	}
	assert.Equal(t, deleted, classifyTermination(workload.Pod{UID: "uid"}, nil).deletion)
}

func TestClassifyTerminationSetsTheDetailOfADisruption(t *testing.T) {
	for _, tc := range []struct {
		reason  string
		message string
		want    journal.Detail
	}{
		{"PreemptionByScheduler", "default-scheduler: preempting", journal.DetailSchedulerPreemption},
		{"EvictionByEvictionAPI", "Eviction API: evicting", journal.DetailDrain},
		{"DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint", journal.DetailTaint},
		{"DeletionByDeviceTaintManager", "Device Taint manager: deleting due to NoExecute taint", journal.DetailTaint},
		{"TerminationByKubelet", "Pod was terminated in response to imminent node shutdown.", journal.DetailNodeShutdown},
		{"TerminationByKubelet", "The node was low on resource: inodes. ", journal.DetailInodes},
		{"TerminationByKubelet", "The node was low on resource: pids. ", journal.DetailPIDPressure},
		{"Preempting", "Preempted in order to admit critical pod", journal.DetailKubeletPreemption},
		{"DeadlineExceeded", "Pod was active on the node longer than the specified deadline", journal.DetailDeadline},
		{"SomeOperatorsReason", "its log says DeadlineExceeded: no reply", ""},
		{"SomeOperatorsReason", "", ""},
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{Reason: tc.reason, Message: tc.message}}
		assert.Equal(t, tc.want, classifyTermination(workload.Pod{}, pod).detail, "%s: %s", tc.reason, tc.message)
	}
}

func TestClassifyTerminationIgnoresTheConditionThatGPUGuardSets(t *testing.T) {
	pod := &corev1.Pod{Status: corev1.PodStatus{Conditions: disruptionConditions(kubeapi.DisruptionReason, "")}}
	assert.Empty(t, classifyTermination(workload.Pod{}, pod).cause)
}
