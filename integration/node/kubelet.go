package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// KubeletConfigFile is kubelet's config file. A bare node uses [BareKubeletConfig] instead.
const KubeletConfigFile = workDir + "/kubelet.yaml"

// kubeletConfigTemplate leaves the eviction thresholds at kubelet's defaults. Its arguments are the socket of the image
// service, the cgroup driver, and the intervals of node status updates and of volume statistics.
const kubeletConfigTemplate = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://` + ContainerdSocket + `
imageServiceEndpoint: unix://%s
cgroupDriver: %s
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxOpenFiles: 1024
volumePluginDir: /var/lib/kubelet/volume-plugins
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
nodeStatusUpdateFrequency: %s
volumeStatsAggPeriod: %s
evictionPressureTransitionPeriod: 1s
`

// StartKubelet starts or restarts kubelet. The node must have no pods. If imageService is [Stock], kubelet pulls images
// directly from containerd, and otherwise through the gate. The configLines are appended to kubelet's config file.
func (n *Node) StartKubelet(ctx context.Context, imageService Runtime, configLines ...string) error {
	return n.StartKubeletWith(ctx, imageService, nil, configLines...)
}

// StartKubeletWith is like [Node.StartKubelet], with additional command-line flags.
func (n *Node) StartKubeletWith(ctx context.Context, imageService Runtime, flags []string, configLines ...string) error {
	imageSocket := paths.GateSocket
	if imageService == Stock {
		imageSocket = ContainerdSocket
	}
	if n.Kubelet != nil {
		n.Kubelet.Stop(syscall.SIGTERM)
		n.plugin.server.Stop()
	}

	// Remove the old allocations. Kubelet admits its first pods before it frees the GPUs of pods that no longer exist.
	if err := os.RemoveAll(DeviceCheckpoint); err != nil {
		return err
	}
	config := fmt.Sprintf(kubeletConfigTemplate, imageSocket, "cgroupfs", "1s", "2s") + strings.Join(configLines, "\n")
	if err := WriteFile(KubeletConfigFile, config); err != nil {
		return err
	}

	args := []string{
		"kubelet",
		"--config=" + KubeletConfigFile,
		"--kubeconfig", KubeletKubeconfig,
		"--node-ip=" + nodeIP,
		"--housekeeping-interval=2s",
	}
	n.Kubelet = &Daemon{name: "kubelet", args: append(args, flags...), ready: checkKubeletReady}
	if err := n.Kubelet.Supervise(ctx); err != nil {
		return err
	}
	if err := n.startGPUPlugin(ctx); err != nil {
		return err
	}
	return n.waitAllocatable(ctx, GPUResource, len(GPUs))
}

// checkKubeletReady checks that kubelet accepts connections on its PodResources socket and its device plugin socket.
// Kubelet opens the second socket only after it has emptied the device plugin directory, and sometimes crashes before that.
func checkKubeletReady(ctx context.Context) error {
	podResourcesErr := dialCheck("unix", podResourcesSocket)(ctx)
	devicePluginErr := dialCheck("unix", pluginapi.KubeletSocket)(ctx)
	return errors.Join(podResourcesErr, devicePluginErr)
}

// WaitKubelet waits for a kubelet that has been started or restarted, and registers the GPU device plugin with it.
// A real device plugin registers again automatically.
func (n *Node) WaitKubelet(ctx context.Context) error {
	if n.plugin != nil {
		n.plugin.server.Stop()
	}
	if err := Eventually(ctx, Timeout(), "kubelet", func() error { return checkKubeletReady(ctx) }); err != nil {
		return err
	}
	if err := n.startGPUPlugin(ctx); err != nil {
		return err
	}
	if n.API == nil {
		return nil
	}
	return n.waitAllocatable(ctx, GPUResource, len(GPUs))
}

// waitAllocatable waits until the Node object is ready and has count allocatable devices of a resource.
func (n *Node) waitAllocatable(ctx context.Context, resource string, count int) error {
	return n.WaitNode(ctx, "be ready with its "+resource, func(node *corev1.Node) bool {
		devices := node.Status.Allocatable[corev1.ResourceName(resource)]
		return HasCondition(node, corev1.NodeReady) && devices.Value() == int64(count)
	})
}

// WaitNode waits until check returns true for the Node object. The error says "waiting for the node to <what>".
func (n *Node) WaitNode(ctx context.Context, what string, check func(*corev1.Node) bool) error {
	return Eventually(ctx, Timeout(), "the node to "+what, func() error {
		node, err := n.API.Nodes().Get(ctx, Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if !check(node) {
			return fmt.Errorf("the node's conditions are %v", node.Status.Conditions)
		}
		return nil
	})
}

// ClearDiskPressure removes the ballast file and the tests' images. If the node has an API server, it then waits until
// kubelet reports neither disk pressure nor memory pressure, and so admits pods again.
func (n *Node) ClearDiskPressure(ctx context.Context) error {
	ballastErr := n.RemoveBallast()
	imagesErr := n.RemoveImages(ctx)
	if err := errors.Join(ballastErr, imagesErr); err != nil {
		return err
	}
	if n.API == nil {
		return nil
	}
	return n.WaitNode(ctx, "be without pressure", func(node *corev1.Node) bool {
		return !HasCondition(node, corev1.NodeDiskPressure) && !HasCondition(node, corev1.NodeMemoryPressure)
	})
}

// HasCondition reports whether the node's condition of the given type is true.
func HasCondition(node *corev1.Node, conditionType corev1.NodeConditionType) bool {
	for _, condition := range node.Status.Conditions {
		if condition.Type == conditionType {
			return condition.Status == corev1.ConditionTrue
		}
	}
	return false
}
