package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	manifestDir = workDir + "/manifests"
	// nodeStatusUpdateFrequency is how often the standalone kubelet updates its idea of the node.
	nodeStatusUpdateFrequency = 10 * time.Second
)

func standaloneKubeletConfig(imageSocket string) string {
	return fmt.Sprintf(kubeletConfigTemplate, imageSocket, "systemd", nodeStatusUpdateFrequency, time.Minute) + "staticPodPath: " + manifestDir + "\n"
}

// startStandaloneKubelet does without an API server, which would take most of an emulated CPU.
func (n *Node) startStandaloneKubelet(ctx context.Context) error {
	if err := errors.Join(WriteFile(KubeletConfigFile, standaloneKubeletConfig(paths.GateSocket)), os.MkdirAll(manifestDir, 0o755)); err != nil {
		return err
	}
	n.Kubelet = &Daemon{name: "kubelet", ready: checkKubeletReady, args: []string{
		"kubelet", "--config=" + KubeletConfigFile, "--node-ip=" + nodeIP, "--housekeeping-interval=1m",
	}}
	if err := n.Kubelet.Supervise(ctx); err != nil {
		return err
	}
	return n.startGPUPlugin(ctx)
}

// Running is a pod on any kind of node.
type Running struct {
	UID string
	// In has an Exec for each container.
	In map[string]Exec
	// Delete returns once the pod has left the node.
	Delete func()
}

// RunPod runs a pod under the node's kubelet, until it is deleted or the test ends.
func (n *Node) RunPod(t *testing.T, pod *corev1.Pod) Running {
	t.Helper()
	running := Running{In: map[string]Exec{}}
	ctx := context.WithoutCancel(t.Context())
	if n.API != nil {
		n.RunPods(t, pod)
		for _, status := range pod.Status.ContainerStatuses {
			require.Nil(t, status.State.Terminated, status.Name)
		}
		running.Delete = func() { require.NoError(t, n.Delete(ctx, pod)) }
	} else {
		running.Delete = n.runStatic(t, pod)
	}
	require.NoError(t, Eventually(ctx, Timeout(), "the containers of pod "+pod.Name, func() error {
		containers, err := n.runningContainers(ctx, pod)
		for _, container := range containers {
			running.UID = container.GetLabels()["io.kubernetes.pod.uid"]
			running.In[container.GetMetadata().GetName()] = n.InContainer(container.GetId())
		}
		if err == nil && len(containers) < len(pod.Spec.Containers) {
			return fmt.Errorf("%d run", len(containers))
		}
		return err
	}))
	return running
}

// Submit is [Node.RunPod] for a pod that may never run. The result deletes it.
func (n *Node) Submit(t *testing.T, pod *corev1.Pod) (remove func()) {
	t.Helper()
	if n.API == nil {
		return n.runStatic(t, pod)
	}
	n.DeleteLater(t, pod)
	require.NoError(t, n.Create(t.Context(), pod))
	return func() { require.NoError(t, n.Delete(t.Context(), pod)) }
}

// podLabels selects a pod in CRI. A static pod's name ends in the node's.
func (n *Node) podLabels(pod *corev1.Pod) map[string]string {
	name := pod.Name
	if n.API == nil {
		name += "-" + Name
	}
	return map[string]string{"io.kubernetes.pod.name": name}
}

func (n *Node) runningContainers(ctx context.Context, pod *corev1.Pod) ([]*cri.Container, error) {
	listing, err := n.Runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{
		LabelSelector: n.podLabels(pod), State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING},
	}})
	return listing.GetContainers(), err
}

func (n *Node) runStatic(t *testing.T, pod *corev1.Pod) (remove func()) {
	t.Helper()
	pod.APIVersion, pod.Kind, pod.Spec.RuntimeClassName = "v1", "Pod", nil
	manifest, err := json.Marshal(pod)
	require.NoError(t, err)
	// Kubelet must not see half a file.
	path, draft := manifestDir+"/"+pod.Name+".json", workDir+"/manifest"
	require.NoError(t, errors.Join(WriteFile(draft, string(manifest)), os.Rename(draft, path)))

	ctx := context.WithoutCancel(t.Context())
	remove = func() {
		require.NoError(t, os.RemoveAll(path))
		require.NoError(t, Eventually(ctx, Timeout(), "pod "+pod.Name+" to go", func() error {
			listing, err := n.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{
				LabelSelector: n.podLabels(pod), State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
			}})
			if len(listing.GetItems()) > 0 {
				return errors.New("its sandbox still runs")
			}
			return err
		}))
	}
	t.Cleanup(remove)
	return remove
}
