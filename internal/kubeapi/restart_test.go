package kubeapi

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
)

func TestRestartRules(t *testing.T) {
	worker := corev1.Container{
		Name:          "worker",
		RestartPolicy: new(corev1.ContainerRestartPolicyNever),
		RestartPolicyRules: []corev1.ContainerRestartRule{{
			Action:    corev1.ContainerRestartRuleActionRestartAllContainers,
			ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: corev1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{88}},
		}},
	}
	pod := &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: corev1.RestartPolicyOnFailure, Containers: []corev1.Container{worker}}}
	assert.True(t, RestartsAfter(pod, corev1.Container{}, 1))
	assert.False(t, RestartsAfter(pod, corev1.Container{}, 0))
	assert.True(t, RestartsAfter(pod, worker, 88))
	assert.False(t, RestartsAfter(pod, worker, 1))

	for code, want := range map[int32]bool{88: true, 1: false} {
		state := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code}}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "worker", State: state}}
		assert.Equal(t, want, IsRestartingAllContainers(pod), code)
	}
	pod.Status = corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.AllContainersRestarting, Status: corev1.ConditionTrue}}}
	assert.True(t, IsRestartingAllContainers(pod))
}
