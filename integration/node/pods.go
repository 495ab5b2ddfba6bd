package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Container returns a container of the base image. With no command it waits to be stopped.
func Container(name string, command ...string) corev1.Container {
	return corev1.Container{Name: name, Image: Image("base"), ImagePullPolicy: corev1.PullIfNotPresent, Command: command}
}

// Privileged returns the container with privileges.
func Privileged(c corev1.Container) corev1.Container {
	c.SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	return c
}

// WithGPUs returns the container with a limit of some GPUs.
func WithGPUs(c corev1.Container, count int) corev1.Container {
	return WithDevices(c, GPUResource, count)
}

// WithDevices returns the container with a limit of some devices of a [Plugin].
func WithDevices(c corev1.Container, name string, count int) corev1.Container {
	c.Resources.Limits = corev1.ResourceList{corev1.ResourceName(name): *resource.NewQuantity(int64(count), resource.DecimalSI)}
	return c
}

// Pod returns a pod for the node that is not restarted.
func Pod(name string, runtime Runtime, containers ...corev1.Container) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceDefault, Annotations: map[string]string{}},
		Spec: corev1.PodSpec{
			NodeName:                      Name,
			RuntimeClassName:              new(string(runtime)),
			RestartPolicy:                 corev1.RestartPolicyNever,
			TerminationGracePeriodSeconds: new(int64(5)),
			Containers:                    containers,
		},
	}
}

// Mount gives every container of the pod a volume.
func Mount(pod *corev1.Pod, path string, source corev1.VolumeSource) {
	name := fmt.Sprintf("volume-%d", len(pod.Spec.Volumes))
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: path})
		}
	}
}

// Create creates the pod, and fills in what the API server adds.
func (n *Node) Create(ctx context.Context, pod *corev1.Pod) error {
	created, err := n.API.Pods(pod.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	if err == nil {
		*pod = *created
	}
	return err
}

// Start creates the pods and waits until they run.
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
		if pod.Status.Phase != corev1.PodRunning {
			return fmt.Errorf("pod %s is %s: %s %v", pod.Name, pod.Status.Phase, pod.Status.Message, pod.Status.ContainerStatuses)
		}
	}
	return nil
}

// Refresh reads the pod again, in place.
func (n *Node) Refresh(ctx context.Context, pod *corev1.Pod) error {
	current, err := n.API.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	if err == nil {
		*pod = *current
	}
	return err
}

// WaitPod refreshes the pod until check passes.
func (n *Node) WaitPod(ctx context.Context, pod *corev1.Pod, what string, check func() bool) error {
	err := Eventually(ctx, Timeout(), "pod "+pod.Name+" to "+what, func() error {
		if err := n.Refresh(ctx, pod); err != nil || check() {
			return err
		}
		return fmt.Errorf("it is %s", pod.Status.Phase)
	})
	if err != nil {
		description, _ := Run(ctx, "kubectl", "describe", "pod", "--namespace", pod.Namespace, pod.Name)
		return fmt.Errorf("%w\n%s", err, description)
	}
	return nil
}

// WaitEnded waits until the pod has succeeded or failed.
func (n *Node) WaitEnded(ctx context.Context, pod *corev1.Pod) error {
	return n.WaitPod(ctx, pod, "end", func() bool { return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed })
}

// ContainerID returns containerd's ID of a running pod's first container.
func ContainerID(pod *corev1.Pod) string {
	return strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
}

// Evicted reports whether kubelet has evicted the pod. If its containers then
// exit 0, only a condition says so.
func Evicted(pod *corev1.Pod) bool {
	return pod.Status.Reason == "Evicted" || slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.DisruptionTarget && c.Reason == corev1.PodReasonTerminationByKubelet
	})
}

// WaitEvent returns the message of the pod's first Event that contains some text.
func (n *Node) WaitEvent(ctx context.Context, pod *corev1.Pod, text string) (message string, err error) {
	err = Eventually(ctx, Timeout(), fmt.Sprintf("an Event of pod %s with %q", pod.Name, text), func() error {
		events, err := n.API.Events(pod.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(pod.UID)})
		if err != nil {
			return err
		}
		var seen []string
		for _, event := range events.Items {
			if message = event.Message; strings.Contains(message, text) {
				return nil
			}
			seen = append(seen, message)
		}
		return fmt.Errorf("it has %q", seen)
	})
	return message, err
}

// Delete deletes the pods and waits until they have left both the API server and the node.
func (n *Node) Delete(ctx context.Context, pods ...*corev1.Pod) error {
	for _, pod := range pods {
		if err := n.API.Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	var err error
	for _, pod := range pods {
		err = errors.Join(err, Eventually(ctx, Timeout(), "pod "+pod.Name+" to go", func() error { return n.checkGone(ctx, pod) }))
	}
	return err
}

func (n *Node) checkGone(ctx context.Context, pod *corev1.Pod) error {
	if _, err := n.API.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return errors.Join(errors.New("it is still in the API server"), err)
	}
	filter := &cri.PodSandboxFilter{LabelSelector: map[string]string{"io.kubernetes.pod.uid": string(pod.UID)}}
	sandboxes, err := n.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
	for _, sandbox := range sandboxes.GetItems() {
		if sandbox.GetState() == cri.PodSandboxState_SANDBOX_READY {
			return errors.New("its sandbox still runs")
		}
		// Kubelet would do this only at its next collection, within a minute.
		_, err = n.Runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
	}
	return err
}

// In returns an Exec that goes through kubectl.
func In(pod *corev1.Pod, container string) Exec {
	return func(ctx context.Context, command ...string) (string, error) {
		return Run(ctx, append([]string{"kubectl", "exec", "--namespace", pod.Namespace, pod.Name, "-c", container, "--"}, command...)...)
	}
}
