package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// podUIDLabel is the CRI label in which kubelet stores the pod's UID.
const podUIDLabel = "io.kubernetes.pod.uid"

// Create creates the pod, and overwrites *pod with the object that the API server returns.
func (n *Node) Create(ctx context.Context, pod *corev1.Pod) error {
	created, err := n.API.Pods(pod.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	*pod = *created
	return nil
}

// Start creates the pods and waits until they are running.
func (n *Node) Start(ctx context.Context, pods ...*corev1.Pod) error {
	for _, pod := range pods {
		if err := n.Create(ctx, pod); err != nil {
			return err
		}
	}
	for _, pod := range pods {
		if err := n.WaitPod(ctx, pod, "run", func() bool { return pod.Status.Phase != corev1.PodPending }); err != nil {
			return err
		}
		if status := pod.Status; status.Phase != corev1.PodRunning {
			return fmt.Errorf("pod %s is %s: %s %v", pod.Name, status.Phase, status.Message, status.ContainerStatuses)
		}
	}
	return nil
}

// Refresh overwrites *pod with the current object from the API server.
func (n *Node) Refresh(ctx context.Context, pod *corev1.Pod) error {
	current, err := n.API.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	*pod = *current
	return nil
}

// WaitPod refreshes the pod until check returns true.
// The error says "waiting for pod <name> to <what>", and includes the output of "kubectl describe".
func (n *Node) WaitPod(ctx context.Context, pod *corev1.Pod, what string, check func() bool) error {
	err := Eventually(ctx, Timeout(), "pod "+pod.Name+" to "+what, func() error {
		if err := n.Refresh(ctx, pod); err != nil {
			return err
		}
		if !check() {
			return fmt.Errorf("the pod is %s", pod.Status.Phase)
		}
		return nil
	})
	if err != nil {
		description, _ := Run(ctx, "kubectl", "describe", "pod", "--namespace", pod.Namespace, pod.Name)
		return fmt.Errorf("%w\n%s", err, description)
	}
	return nil
}

// WaitEnded waits until the pod has succeeded or failed.
func (n *Node) WaitEnded(ctx context.Context, pod *corev1.Pod) error {
	return n.WaitPod(ctx, pod, "end", func() bool {
		return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	})
}

// ContainerID returns containerd's ID for the first container of a running pod.
func ContainerID(pod *corev1.Pod) string {
	return strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
}

// Evicted reports whether kubelet has evicted the pod.
func Evicted(pod *corev1.Pod) bool {
	if pod.Status.Reason == "Evicted" {
		return true
	}
	// If the containers of an evicted pod exit with code 0, only this condition shows the eviction.
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget && c.Reason == corev1.PodReasonTerminationByKubelet
	})
}

// WaitEvent waits until the pod has an Event whose message contains text, and returns the first such message.
func (n *Node) WaitEvent(ctx context.Context, pod *corev1.Pod, text string) (message string, err error) {
	err = Eventually(ctx, Timeout(), fmt.Sprintf("an Event of pod %s with %q", pod.Name, text), func() error {
		options := metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(pod.UID)}
		events, err := n.API.Events(pod.Namespace).List(ctx, options)
		if err != nil {
			return err
		}
		var seen []string
		for _, event := range events.Items {
			message = event.Message
			if strings.Contains(message, text) {
				return nil
			}
			seen = append(seen, message)
		}
		return fmt.Errorf("the pod's Events are %q", seen)
	})
	return message, err
}

// Delete deletes the pods, and waits until they are gone from both the API server and the node.
func (n *Node) Delete(ctx context.Context, pods ...*corev1.Pod) error {
	for _, pod := range pods {
		err := n.API.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	var errs []error
	for _, pod := range pods {
		err := Eventually(ctx, Timeout(), "pod "+pod.Name+" to be removed", func() error { return n.checkGone(ctx, pod) })
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// checkGone returns an error if the pod is still in the API server or has a running sandbox.
// It removes the pod's stopped sandboxes.
func (n *Node) checkGone(ctx context.Context, pod *corev1.Pod) error {
	if _, err := n.API.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return errors.Join(errors.New("the pod is still in the API server"), err)
	}
	filter := &cri.PodSandboxFilter{LabelSelector: map[string]string{podUIDLabel: string(pod.UID)}}
	sandboxes, err := n.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
	for _, sandbox := range sandboxes.GetItems() {
		if sandbox.GetState() == cri.PodSandboxState_SANDBOX_READY {
			return errors.New("the pod's sandbox is still running")
		}
		// Kubelet would remove the sandbox only at its next garbage collection, up to a minute later.
		_, err = n.Runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
	}
	return err
}

// In returns an [Exec] that runs commands in a container of the pod with "kubectl exec".
func In(pod *corev1.Pod, container string) Exec {
	return func(ctx context.Context, command ...string) (string, error) {
		args := []string{"kubectl", "exec", "--namespace", pod.Namespace, pod.Name, "-c", container, "--"}
		return Run(ctx, append(args, command...)...)
	}
}
