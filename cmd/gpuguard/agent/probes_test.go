package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestFailedProbes(t *testing.T) {
	stop := time.Unix(100, 5e8)
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	ended := func(at int64) corev1.ContainerState {
		return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{FinishedAt: metav1.Unix(at, 0)}}
	}
	waiting := func(reason string) corev1.ContainerState {
		return corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}}
	}
	for name, c := range map[string]struct {
		state, last                                     corev1.ContainerState
		otherStopped, over, sidecar, unprobed, newImage bool
		want                                            bool
	}{
		"restarted":                      {state: running, last: ended(100), want: true},
		"backing off":                    {state: waiting("CrashLoopBackOff"), last: ended(101), want: true},
		"ended beside one that runs":     {state: ended(101), want: true},
		"ended with its pod":             {state: ended(101), otherStopped: true, over: true, want: true},
		"still stopping":                 {state: running, last: ended(50)},
		"the first to go in an eviction": {state: ended(101), otherStopped: true},
		"a sidecar of a finished job":    {state: ended(101), otherStopped: true, over: true, sidecar: true},
		"a failed hook":                  {state: waiting("PostStartHookError"), last: ended(101)},
		"a new image":                    {state: running, last: ended(101), newImage: true},
		"no probe":                       {state: running, last: ended(101), unprobed: true},
	} {
		probed := corev1.Container{Name: "probed", LivenessProbe: &corev1.Probe{}}
		if c.unprobed {
			probed.LivenessProbe = nil
		}
		status := corev1.ContainerStatus{Name: "probed", State: c.state, LastTerminationState: c.last}
		pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "other", State: running}}}}
		if c.sidecar {
			pod.Spec.InitContainers, pod.Status.InitContainerStatuses = []corev1.Container{probed}, []corev1.ContainerStatus{status}
		} else {
			pod.Spec.Containers, pod.Status.ContainerStatuses = []corev1.Container{probed}, append(pod.Status.ContainerStatuses, status)
		}
		stopped := map[string]time.Time{"probed": stop}
		if c.otherStopped {
			stopped["other"] = stop
		}
		if c.over {
			pod.Status.Phase = corev1.PodFailed
		}
		before := &corev1.Pod{}
		if c.newImage {
			before.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "probed", ImageID: "old"}}
		}
		assert.Equal(t, c.want, len(failedProbes(before, pod, stopped)) == 1, name)
	}
}
