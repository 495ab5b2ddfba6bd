//go:build slow

package kubernetes

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/faults"
	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func TestMaximumNumberOfPodsStartAndStopTogether(t *testing.T) {
	// This is kubelet's default limit.
	const maxPods = 110
	g := gatetest.New(t, suite.Node(t))
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.NewLeakCheck(t, g)

	pods := make([]*corev1.Pod, maxPods)
	for i := range pods {
		trainer := incident.Trainer(fmt.Sprint("one-of-many-", i))
		container := node.Privileged(node.Container("main", trainer.Command(0)...))
		if i < len(node.GPUs) {
			container = node.WithGPUs(container, 1)
		}
		pods[i] = incident.TrainerPod(string(trainer), node.Guarded, container)
	}
	start := time.Now()
	g.RunPods(t, pods...)
	t.Log("all pods were running after", time.Since(start).Round(time.Second))

	var openedMinors []int
	for i, pod := range pods {
		require.NoError(t, incident.Trainer(pod.Name).Wait(t.Context(), "ready"))
		access, err := incident.Probe(t.Context(), g.InContainer(node.ContainerID(pod)))
		require.NoError(t, err)
		requestedGPU := i < len(node.GPUs)
		openedGPU := len(access.OpenedAfterMknod) > 0
		assert.Equal(t, requestedGPU, openedGPU, pod.Name)
		openedMinors = append(openedMinors, access.OpenedAfterMknod...)
	}
	assert.ElementsMatch(t, []int{0, 1, 2, 3}, openedMinors)

	require.NoError(t, g.Delete(t.Context(), pods...))
	for _, pod := range pods {
		trainer := incident.Trainer(pod.Name)
		assert.True(t, trainer.Saved(), pod.Name)
		assert.Equal(t, []string{incident.USR1}, trainer.Signals(), pod.Name)
	}
	requireNoLeaks()
}
