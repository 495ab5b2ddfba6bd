package gate

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestStorageRequests(t *testing.T) {
	asking := func(size string) corev1.Container {
		return corev1.Container{Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceEphemeralStorage: apiresource.MustParse(size)}}}
	}
	sidecar := asking("5")
	sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	spec := corev1.PodSpec{InitContainers: []corev1.Container{asking("30"), sidecar}, Containers: []corev1.Container{asking("10"), asking("20")}}
	assert.Equal(t, map[string]int64{"job": 35, "static": 35, "huge": maxRequest}, storageRequests([]corev1.Pod{
		{ObjectMeta: metav1.ObjectMeta{UID: "job"}, Spec: spec},
		{ObjectMeta: metav1.ObjectMeta{UID: "mirror", Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "static"}}, Spec: spec},
		{ObjectMeta: metav1.ObjectMeta{UID: "done"}, Spec: spec, Status: corev1.PodStatus{Phase: corev1.PodSucceeded}},
		{ObjectMeta: metav1.ObjectMeta{UID: "huge"}, Spec: corev1.PodSpec{Containers: []corev1.Container{asking("7Ei")}}},
	}))
}

func TestReplacedByAcceptsOnlyAnUnstartedPodWithAController(t *testing.T) {
	pending := corev1.PodStatus{Phase: corev1.PodPending}
	for name, c := range map[string]struct {
		owner  string
		status corev1.PodStatus
		want   bool
	}{
		"a Job's":        {"Job", pending, true},
		"a runner's":     {"EphemeralRunner", pending, true},
		"nobody's":       {"", pending, false},
		"a DaemonSet's":  {"DaemonSet", pending, false},
		"a static pod":   {"Node", pending, false},
		"running":        {"Job", corev1.PodStatus{Phase: corev1.PodRunning}, false},
		"initialised":    {"Job", corev1.PodStatus{Phase: corev1.PodPending, InitContainerStatuses: []corev1.ContainerStatus{{ContainerID: "c"}}}, false},
		"partly started": {"Job", corev1.PodStatus{Phase: corev1.PodPending, ContainerStatuses: []corev1.ContainerStatus{{ContainerID: "c"}, {}}}, false},
	} {
		pod := &corev1.Pod{Status: c.status}
		if c.owner != "" {
			pod.OwnerReferences = []metav1.OwnerReference{{Kind: c.owner, Controller: new(true)}}
		}
		_, replaced := replacedBy(pod)
		assert.Equal(t, c.want, replaced, name)
	}
}
