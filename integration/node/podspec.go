package node

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Container returns a container that uses the base image. Without a command, the container waits until it is stopped.
func Container(name string, command ...string) corev1.Container {
	return corev1.Container{Name: name, Image: Image("base"), ImagePullPolicy: corev1.PullIfNotPresent, Command: command}
}

// Privileged returns a privileged copy of the container.
func Privileged(c corev1.Container) corev1.Container {
	c.SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	return c
}

// WithGPUs returns a copy of the container whose only resource limit is count GPUs.
func WithGPUs(c corev1.Container, count int) corev1.Container {
	return WithDevices(c, GPUResource, count)
}

// WithDevices returns a copy of the container whose only resource limit is count devices of a [Plugin].
func WithDevices(c corev1.Container, resourceName string, count int) corev1.Container {
	quantity := resource.NewQuantity(int64(count), resource.DecimalSI)
	c.Resources.Limits = corev1.ResourceList{corev1.ResourceName(resourceName): *quantity}
	return c
}

// Pod returns a pod that is assigned to the node, and whose containers are never restarted.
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

// Mount adds a volume to the pod, and mounts it at path in every container, including the init containers.
func Mount(pod *corev1.Pod, path string, source corev1.VolumeSource) {
	name := fmt.Sprintf("volume-%d", len(pod.Spec.Volumes))
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	volumeMount := corev1.VolumeMount{Name: name, MountPath: path}
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, volumeMount)
		}
	}
}
