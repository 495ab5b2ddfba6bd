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

func TestJudge(t *testing.T) {
	const (
		deleted = api.PodStoppingResponse_DELETION_REQUESTED
		kept    = api.PodStoppingResponse_DELETION_NOT_REQUESTED
	)
	disrupted := func(reason, message string) []corev1.PodCondition {
		return []corev1.PodCondition{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reason, Message: message}}
	}
	for name, c := range map[string]struct {
		edit     func(*corev1.Pod)
		deletion api.PodStoppingResponse_Deletion
		cause    journal.Cause
		final    bool
	}{
		"no word yet": {func(*corev1.Pod) {}, kept, "", false},
		"ended":       {func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed }, kept, "", true},
		"deleted":     {func(p *corev1.Pod) { p.DeletionTimestamp = &metav1.Time{} }, deleted, journal.CauseDeletion, true},
		"replaced":    {func(p *corev1.Pod) { p.UID = "another" }, deleted, journal.CauseDeletion, true},
		"static": {func(p *corev1.Pod) {
			p.UID, p.Annotations = "mirror", map[string]string{corev1.MirrorPodAnnotationKey: "uid"}
		}, api.PodStoppingResponse_DELETION_UNKNOWN, "", true},
		"preempted": {func(p *corev1.Pod) {
			p.DeletionTimestamp, p.Status.Conditions = &metav1.Time{}, disrupted("PreemptionByScheduler", "")
		}, deleted, journal.CauseDisruption, true},
		"evicted for memory": {func(p *corev1.Pod) {
			p.Status.Reason, p.Status.Message = "Evicted", "The node was low on resource: memory."
		}, kept, journal.CauseMemoryPressure, true},
		"evicted, and exited 0": {func(p *corev1.Pod) {
			p.Status.Conditions = disrupted("TerminationByKubelet", "The node was low on resource: ephemeral-storage.")
		}, kept, journal.CauseDiskPressure, true},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "uid"}}
		c.edit(pod)
		v := classifyTermination(workload.Pod{UID: "uid"}, pod)
		assert.Equal(t, stopStatus{c.deletion, c.cause, v.detail, v.message, c.final}, v, name)
	}
	assert.Equal(t, deleted, classifyTermination(workload.Pod{UID: "uid"}, nil).deletion)
}

func TestTheDetailOfADisruption(t *testing.T) {
	for stated, want := range map[[2]string]journal.Detail{
		{"PreemptionByScheduler", "default-scheduler: preempting"}:                                journal.DetailSchedulerPreemption,
		{"EvictionByEvictionAPI", "Eviction API: evicting"}:                                       journal.DetailDrain,
		{"DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint"}:              journal.DetailTaint,
		{"TerminationByKubelet", "Pod was terminated in response to imminent node shutdown."}:     journal.DetailNodeShutdown,
		{"TerminationByKubelet", "The node was low on resource: inodes. "}:                        journal.DetailInodes,
		{"TerminationByKubelet", "The node was low on resource: pids. "}:                          journal.DetailPIDPressure,
		{"Preempting", "Preempted in order to admit critical pod"}:                                journal.DetailKubeletPreemption,
		{"DeadlineExceeded", "Pod was active on the node longer than the specified deadline"}:     journal.DetailDeadline,
		{"SomeOperatorsReason", "its log says DeadlineExceeded: no reply"}:                        "",
		{"DeletionByDeviceTaintManager", "Device Taint manager: deleting due to NoExecute taint"}: journal.DetailTaint,
		{"SomeOperatorsReason", ""}: "",
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{Reason: stated[0], Message: stated[1]}}
		assert.Equal(t, want, classifyTermination(workload.Pod{}, pod).detail, stated)
	}
	marked := &corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: kubeapi.DisruptionReason}}}}
	assert.Empty(t, classifyTermination(workload.Pod{}, marked).cause, "gpuguard's own mark is not Kubernetes' word")
}

func TestAnOrdinaryStopMakesNoEvent(t *testing.T) {
	for cause, want := range map[journal.Cause]bool{journal.CauseUnknown: false, journal.CauseDiskPressure: true} {
		_, got := eventFor(journal.Entry{Kind: journal.KindStop, Cause: cause, Pod: workload.Pod{UID: "uid"}})
		assert.Equal(t, want, got, cause)
	}
}
