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

func TestAFullNodeStartsAndStopsAtOnce(t *testing.T) {
	const kubeletsLimit = 110
	g := gatetest.New(t, suite.Node(t))
	require.NoError(t, incident.MakeTraceDir())
	requireNoLeaks := faults.ForbidLeaks(t, g)
	pods := make([]*corev1.Pod, kubeletsLimit)
	for i := range pods {
		job := incident.Trainer(fmt.Sprint("one-of-many-", i))
		container := node.Privileged(node.Container("main", job.Command(0)...))
		if i < len(node.GPUs) {
			container = node.WithGPUs(container, 1)
		}
		pods[i] = incident.TrainerPod(string(job), node.Guarded, container)
	}
	began := time.Now()
	g.RunPods(t, pods...)
	t.Log("all ran after", time.Since(began).Round(time.Second))

	var opened []int
	for i, pod := range pods {
		require.NoError(t, incident.Trainer(pod.Name).Wait(t.Context(), "ready"))
		access, err := incident.Probe(t.Context(), g.InContainer(node.ContainerID(pod)))
		require.NoError(t, err)
		assert.Equal(t, i < len(node.GPUs), len(access.OpenedAfterMknod) > 0, pod.Name)
		opened = append(opened, access.OpenedAfterMknod...)
	}
	assert.ElementsMatch(t, []int{0, 1, 2, 3}, opened)

	require.NoError(t, g.Delete(t.Context(), pods...))
	for _, pod := range pods {
		job := incident.Trainer(pod.Name)
		assert.True(t, job.Saved(), pod.Name)
		assert.Equal(t, []string{incident.USR1}, job.Signals(), pod.Name)
	}
	requireNoLeaks()
}
