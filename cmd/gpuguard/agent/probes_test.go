package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestContainersWithFailedProbe(t *testing.T) {
	stopTime := time.Unix(100, 5e8)
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	terminatedAt := func(seconds int64) corev1.ContainerState {
		return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{FinishedAt: metav1.Unix(seconds, 0)}}
	}
	waiting := func(reason string) corev1.ContainerState {
		return corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}}
	}

	// Each pod has two containers: "probed", which the test case describes, and "other".
	for name, tc := range map[string]struct {
		state        corev1.ContainerState
		lastState    corev1.ContainerState
		otherStopped bool
		podEnded     bool
		isSidecar    bool
		noProbe      bool
		imageChanged bool
		want         bool
	}{
		"restarted":                     {state: running, lastState: terminatedAt(100), want: true},
		"backing off":                   {state: waiting("CrashLoopBackOff"), lastState: terminatedAt(101), want: true},
		"terminated while another runs": {state: terminatedAt(101), want: true},
		"terminated with its pod":       {state: terminatedAt(101), otherStopped: true, podEnded: true, want: true},
		"still stopping":                {state: running, lastState: terminatedAt(50)},
		"first to stop in an eviction":  {state: terminatedAt(101), otherStopped: true},
		"a sidecar of a finished pod":   {state: terminatedAt(101), otherStopped: true, podEnded: true, isSidecar: true},
		"a failed hook":                 {state: waiting("PostStartHookError"), lastState: terminatedAt(101)},
		"a new image":                   {state: running, lastState: terminatedAt(101), imageChanged: true},
		"no probe":                      {state: running, lastState: terminatedAt(101), noProbe: true},
	} {
		probed := corev1.Container{Name: "probed", LivenessProbe: &corev1.Probe{}}
		if tc.noProbe {
			probed.LivenessProbe = nil
		}
		status := corev1.ContainerStatus{Name: "probed", State: tc.state, LastTerminationState: tc.lastState}

		pod := &corev1.Pod{}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "other", State: running}}
		if tc.isSidecar {
			pod.Spec.InitContainers = []corev1.Container{probed}
			pod.Status.InitContainerStatuses = []corev1.ContainerStatus{status}
		} else {
			pod.Spec.Containers = []corev1.Container{probed}
			pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, status)
		}
		if tc.podEnded {
			pod.Status.Phase = corev1.PodFailed
		}

		stopTimes := map[string]time.Time{"probed": stopTime}
		if tc.otherStopped {
			stopTimes["other"] = stopTime
		}
		podAtStop := &corev1.Pod{}
		if tc.imageChanged {
			podAtStop.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "probed", ImageID: "old"}}
		}

		failed := containersWithFailedProbe(podAtStop, pod, stopTimes)
		assert.Equal(t, tc.want, len(failed) == 1, name)
	}
}
