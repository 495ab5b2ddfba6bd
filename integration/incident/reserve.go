package incident

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
)

const (
	// HugeImageSize models an image of 21.7 GB at 1/100 scale. The node's disk models 100 GB at the same scale.
	HugeImageSize = 217_000_000
	// freeShare is the share of the disk that is free before the pull. The blob and the unpacked layer fit into it,
	// but they leave less free space than kubelet's eviction threshold of 15%.
	freeShare = 0.55
	// pressureDetectionTime is how long kubelet may need to notice disk pressure. It is longer than kubelet's check interval of
	// 10 s plus the age of the statistics that kubelet uses.
	pressureDetectionTime = 15 * time.Second
)

// ReserveResult is the outcome of [HugeImage].
type ReserveResult struct {
	// Downloaded is how many bytes of the huge layer the registry served.
	Downloaded int64
	// Refusal is the message of the pod's Event if the pull was refused, and empty otherwise.
	Refusal string
	// DiskPressure is true if the node reported the DiskPressure condition after the pull.
	DiskPressure bool
	// Neighbours is the number of other pods that were running before the pull.
	Neighbours int
	// Evicted is the number of those other pods that kubelet evicted.
	Evicted int
	// SmallPodRan is true if a pod with a new, small image could start afterwards.
	SmallPodRan bool
}

// HugeImage reproduces the Reserve incident: the image pull of one pod fills the disk, and kubelet evicts the other
// pods on the node.
func HugeImage(ctx context.Context, n *node.Node, runtime node.Runtime) (result ReserveResult, err error) {
	hugeLayer, err := PushRandomImage(n, "huge", HugeImageSize)
	if err != nil {
		return result, err
	}
	if _, err := PushRandomImage(n, "small", 1_000_000); err != nil {
		return result, err
	}
	if err := n.StartKubelet(ctx, runtime); err != nil {
		return result, err
	}
	if err := n.RemoveImages(ctx); err != nil {
		return result, err
	}

	newPod := func(name, image string) *corev1.Pod {
		container := node.Container("main")
		container.Image = node.Image(image)
		return node.Pod(name+"-"+string(runtime), runtime, container)
	}
	neighbours := []*corev1.Pod{newPod("neighbour-a", "base"), newPod("neighbour-b", "base")}
	hugePod := newPod("huge", "huge")
	smallPod := newPod("small", "small")
	// Kubelet first evicts the pods that use more storage than they requested, and it does not count an image as usage
	// of any pod. With this request, the pod that causes the disk pressure is the last candidate for eviction.
	hugePod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{
		corev1.ResourceEphemeralStorage: resource.MustParse("10Mi"),
	}
	defer func() {
		err = errors.Join(err, n.Delete(ctx, append(neighbours, hugePod, smallPod)...), n.ClearDiskPressure(ctx))
	}()

	if err := n.Start(ctx, neighbours...); err != nil {
		return result, err
	}
	if err := n.LeaveFree(freeShare); err != nil {
		return result, err
	}
	if err := n.Create(ctx, hugePod); err != nil {
		return result, err
	}
	result.Refusal, err = awaitPull(ctx, n, hugePod)
	if err != nil {
		return result, err
	}

	result.Downloaded = n.Registry.Served(hugeLayer)
	result.Neighbours = len(neighbours)
	result.DiskPressure, result.Evicted, err = watchEvictions(ctx, n, neighbours)
	if err != nil {
		return result, err
	}

	if err := n.Create(ctx, smallPod); err != nil {
		return result, err
	}
	err = n.WaitPod(ctx, smallPod, "start or be rejected", func() bool {
		return smallPod.Status.Phase != corev1.PodPending
	})
	result.SmallPodRan = smallPod.Status.Phase == corev1.PodRunning
	return result, err
}

// PushRandomImage pushes an image with one new layer of size random bytes, and returns that layer.
func PushRandomImage(n *node.Node, name string, size int64) (registry.Layer, error) {
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, registry.RandomFile("weights", size))
	if err != nil {
		return layer, err
	}
	return layer, n.PushImage(name, layer)
}

// awaitPull waits for the pod's image pull to finish. If the pull failed, it returns the message of kubelet's Event.
func awaitPull(ctx context.Context, n *node.Node, pod *corev1.Pod) (failure string, err error) {
	err = n.WaitPod(ctx, pod, "finish or fail its image pull", func() bool {
		return pod.Status.Phase != corev1.PodPending || hasImagePullError(pod)
	})
	if err != nil {
		return "", err
	}
	if pod.Status.Phase != corev1.PodPending {
		return "", nil
	}
	return n.WaitEvent(ctx, pod, "Failed to pull image")
}

// hasImagePullError reports whether the pod's first container is waiting because of ErrImagePull or ImagePullBackOff.
func hasImagePullError(pod *corev1.Pod) bool {
	if len(pod.Status.ContainerStatuses) == 0 {
		return false
	}
	waiting := pod.Status.ContainerStatuses[0].State.Waiting
	return waiting != nil && strings.Contains(waiting.Reason, "ImagePull")
}

// watchEvictions waits until kubelet has evicted all the pods for disk pressure, or until kubelet has had time to check
// the disk and reports no pressure. It returns whether the node had disk pressure at any time, and how many of the pods
// were evicted.
func watchEvictions(ctx context.Context, n *node.Node, pods []*corev1.Pod) (sawPressure bool, evicted int, err error) {
	start := time.Now()
	err = node.Eventually(ctx, node.Timeout(), "kubelet to evict the pods or report no disk pressure", func() error {
		current, err := n.API.Nodes().Get(ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		hasPressure := node.HasCondition(current, corev1.NodeDiskPressure)
		sawPressure = sawPressure || hasPressure

		evicted = 0
		for _, pod := range pods {
			if err := n.Refresh(ctx, pod); err != nil {
				return err
			}
			if node.Evicted(pod) {
				evicted++
			}
		}

		allEvicted := sawPressure && evicted == len(pods)
		diskIsHealthy := !hasPressure && time.Since(start) > pressureDetectionTime
		if allEvicted || diskIsHealthy {
			return nil
		}
		return fmt.Errorf("DiskPressure is %t and %d pods are evicted", hasPressure, evicted)
	})
	return sawPressure, evicted, err
}
