package kubeapi

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// IsNativeSidecar reports whether an init container keeps running beside the pod's containers.
func IsNativeSidecar(initContainer corev1.Container) bool {
	return initContainer.RestartPolicy != nil && *initContainer.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// RestartsAfter reports whether kubelet starts a container again after it has exited with the given code.
func RestartsAfter(pod *corev1.Pod, container corev1.Container, exitCode int32) bool {
	if matchingRestartRule(container, exitCode) != nil {
		return true
	}
	policy := pod.Spec.RestartPolicy
	if container.RestartPolicy != nil {
		policy = corev1.RestartPolicy(*container.RestartPolicy)
	}
	return policy == corev1.RestartPolicyAlways || (policy == corev1.RestartPolicyOnFailure && exitCode != 0)
}

// IsRestartingAllContainers reports whether kubelet is restarting all of the pod's containers because of a restart rule.
func IsRestartingAllContainers(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.AllContainersRestarting && condition.Status == corev1.ConditionTrue {
			return true
		}
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		exit := ContainerStatus(pod, container.Name).State.Terminated
		if exit == nil {
			continue
		}
		rule := matchingRestartRule(container, exit.ExitCode)
		if rule != nil && rule.Action == corev1.ContainerRestartRuleActionRestartAllContainers {
			return true
		}
	}
	return false
}

// matchingRestartRule returns the container's first restart rule for an exit code, or nil.
func matchingRestartRule(container corev1.Container, exitCode int32) *corev1.ContainerRestartRule {
	for _, rule := range container.RestartPolicyRules {
		if rule.ExitCodes == nil {
			continue
		}
		mustBeListed := rule.ExitCodes.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn
		if slices.Contains(rule.ExitCodes.Values, exitCode) == mustBeListed {
			return &rule
		}
	}
	return nil
}

// ContainerStatus returns the status of the named container, or the zero value if the pod has no status for it.
func ContainerStatus(pod *corev1.Pod, name string) corev1.ContainerStatus {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.Name == name {
			return status
		}
	}
	return corev1.ContainerStatus{}
}
