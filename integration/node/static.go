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
	// manifestDir holds the manifests of static pods.
	manifestDir = workDir + "/manifests"
	// nodeStatusUpdateFrequency is how often the standalone kubelet updates its node status.
	nodeStatusUpdateFrequency = 10 * time.Second
)

func standaloneKubeletConfig(imageSocket string) string {
	config := fmt.Sprintf(kubeletConfigTemplate, imageSocket, "systemd", nodeStatusUpdateFrequency, time.Minute)
	return config + "staticPodPath: " + manifestDir + "\n"
}

// startStandaloneKubelet starts a kubelet that runs only static pods.
// The virtual machine has no API server, because that would use most of an emulated CPU.
func (n *Node) startStandaloneKubelet(ctx context.Context) error {
	if err := WriteFile(KubeletConfigFile, standaloneKubeletConfig(paths.GateSocket)); err != nil {
		return err
	}
	if err := os.MkdirAll(manifestDir, 0o755); err != nil {
		return err
	}
	n.Kubelet = &Daemon{
		name:  "kubelet",
		args:  []string{"kubelet", "--config=" + KubeletConfigFile, "--node-ip=" + nodeIP, "--housekeeping-interval=1m"},
		ready: checkKubeletReady,
	}
	if err := n.Kubelet.Supervise(ctx); err != nil {
		return err
	}
	return n.startGPUPlugin(ctx)
}

// Running is a pod that kubelet runs, either from the API server or as a static pod.
type Running struct {
	UID string
	// In has an Exec for each container, by the container's name.
	In map[string]Exec
	// Delete deletes the pod, and waits until it is gone from the node.
	Delete func()
}

// RunPod has kubelet run a pod until it is deleted or the test ends, and waits until its containers are running.
// On a node without an API server, the pod is a static pod.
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
		if err != nil {
			return err
		}
		for _, container := range containers {
			running.UID = container.GetLabels()[podUIDLabel]
			running.In[container.GetMetadata().GetName()] = n.InContainer(container.GetId())
		}
		if len(containers) < len(pod.Spec.Containers) {
			return fmt.Errorf("%d containers are running", len(containers))
		}
		return nil
	}))
	return running
}

// Submit is like [Node.RunPod], but does not wait for the pod, which may never run.
// It returns a function that deletes the pod.
func (n *Node) Submit(t *testing.T, pod *corev1.Pod) (remove func()) {
	t.Helper()
	if n.API == nil {
		return n.runStatic(t, pod)
	}
	n.DeleteLater(t, pod)
	require.NoError(t, n.Create(t.Context(), pod))
	return func() { require.NoError(t, n.Delete(t.Context(), pod)) }
}

// podLabels returns the CRI labels that select the pod. Kubelet appends the node's name to the name of a static pod.
func (n *Node) podLabels(pod *corev1.Pod) map[string]string {
	name := pod.Name
	if n.API == nil {
		name += "-" + Name
	}
	return map[string]string{"io.kubernetes.pod.name": name}
}

func (n *Node) runningContainers(ctx context.Context, pod *corev1.Pod) ([]*cri.Container, error) {
	filter := &cri.ContainerFilter{
		LabelSelector: n.podLabels(pod),
		State:         &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING},
	}
	listing, err := n.Runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: filter})
	return listing.GetContainers(), err
}

// runStatic writes the pod's manifest to manifestDir. It returns a function that removes the manifest and waits until
// the pod has stopped. That function also runs when the test ends.
func (n *Node) runStatic(t *testing.T, pod *corev1.Pod) (remove func()) {
	t.Helper()
	pod.APIVersion = "v1"
	pod.Kind = "Pod"
	pod.Spec.RuntimeClassName = nil
	manifest, err := json.Marshal(pod)
	require.NoError(t, err)

	// Write the manifest elsewhere and rename it, so that kubelet never reads a partial file.
	const tempPath = workDir + "/manifest"
	path := manifestDir + "/" + pod.Name + ".json"
	require.NoError(t, WriteFile(tempPath, string(manifest)))
	require.NoError(t, os.Rename(tempPath, path))

	ctx := context.WithoutCancel(t.Context())
	remove = func() {
		require.NoError(t, os.RemoveAll(path))
		require.NoError(t, Eventually(ctx, Timeout(), "pod "+pod.Name+" to be removed", func() error {
			return n.checkSandboxStopped(ctx, pod)
		}))
	}
	t.Cleanup(remove)
	return remove
}

func (n *Node) checkSandboxStopped(ctx context.Context, pod *corev1.Pod) error {
	filter := &cri.PodSandboxFilter{
		LabelSelector: n.podLabels(pod),
		State:         &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
	}
	listing, err := n.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
	if err != nil {
		return err
	}
	if len(listing.GetItems()) > 0 {
		return errors.New("the pod's sandbox is still running")
	}
	return nil
}
