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
	// HugeImageSize is a hundredth of 21.7 GB, as the node's disk is of 100 GB.
	HugeImageSize = 217_000_000
	// freeShare is room for the image, packed and unpacked, but not for kubelet's 15% too.
	freeShare = 0.55
	// evictionRound is longer than kubelet's 10 s between looks at the disk, plus the age of its figures.
	evictionRound = 15 * time.Second
)

// ReserveResult is the outcome of [HugeImage].
type ReserveResult struct {
	// Downloaded is how many bytes of the huge layer left the registry.
	Downloaded int64
	// Refusal is the pod's Event, if the pull was refused.
	Refusal      string
	DiskPressure bool
	Neighbours   int
	Evicted      int
	// SmallPodRan is whether a pod with a new, small image could start afterwards.
	SmallPodRan bool
}

// HugeImage is the second incident: one pull fills the disk, and the pods
// that are evicted for it are the neighbours.
func HugeImage(ctx context.Context, n *node.Node, runtime node.Runtime) (result ReserveResult, err error) {
	huge, err := PushRandomImage(n, "huge", HugeImageSize)
	if err != nil {
		return result, err
	}
	if _, err := PushRandomImage(n, "small", 1_000_000); err != nil {
		return result, err
	}
	if err := errors.Join(n.StartKubelet(ctx, runtime), n.RemoveImages(ctx)); err != nil {
		return result, err
	}
	pod := func(name, image string) *corev1.Pod {
		container := node.Container("main")
		container.Image = node.Image(image)
		return node.Pod(name+"-"+string(runtime), runtime, container)
	}
	neighbours := []*corev1.Pod{pod("neighbour-a", "base"), pod("neighbour-b", "base")}
	culprit, small := pod("huge", "huge"), pod("small", "small")
	// Kubelet evicts first the pods that use more than they asked for, and
	// counts an image against nobody.
	culprit.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceEphemeralStorage: resource.MustParse("10Mi")}
	defer func() {
		err = errors.Join(err, n.Delete(ctx, append(neighbours, culprit, small)...), n.ClearDiskPressure(ctx))
	}()

	if err := n.Start(ctx, neighbours...); err != nil {
		return result, err
	}
	if err := errors.Join(n.LeaveFree(freeShare), n.Create(ctx, culprit)); err != nil {
		return result, err
	}
	if result.Refusal, err = awaitPull(ctx, n, culprit); err != nil {
		return result, err
	}
	result.Downloaded, result.Neighbours = n.Registry.Served(huge), len(neighbours)
	if result.DiskPressure, result.Evicted, err = watchEvictions(ctx, n, neighbours); err != nil {
		return result, err
	}
	if err := n.Create(ctx, small); err != nil {
		return result, err
	}
	err = n.WaitPod(ctx, small, "start or be turned away", func() bool { return small.Status.Phase != corev1.PodPending })
	result.SmallPodRan = small.Status.Phase == corev1.PodRunning
	return result, err
}

// PushRandomImage stores an image with one new layer of the given size, and returns that layer.
func PushRandomImage(n *node.Node, name string, size int64) (registry.Layer, error) {
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, registry.RandomFile("weights", size))
	if err != nil {
		return layer, err
	}
	return layer, n.PushImage(name, layer)
}

// awaitPull waits for the pull to end, and returns kubelet's Event if it failed.
func awaitPull(ctx context.Context, n *node.Node, pod *corev1.Pod) (failure string, err error) {
	err = n.WaitPod(ctx, pod, "get its image or an error", func() bool {
		statuses := pod.Status.ContainerStatuses
		return pod.Status.Phase != corev1.PodPending ||
			len(statuses) > 0 && statuses[0].State.Waiting != nil && strings.Contains(statuses[0].State.Waiting.Reason, "ImagePull")
	})
	if err != nil || pod.Status.Phase != corev1.PodPending {
		return "", err
	}
	return n.WaitEvent(ctx, pod, "Failed to pull image")
}

// watchEvictions watches until all the pods are evicted, or until kubelet has
// looked at the disk and found no pressure.
func watchEvictions(ctx context.Context, n *node.Node, pods []*corev1.Pod) (pressure bool, evicted int, err error) {
	start := time.Now()
	err = node.Eventually(ctx, node.Timeout(), "kubelet's verdict on the disk", func() error {
		current, err := n.API.Nodes().Get(ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		now := node.HasCondition(current, corev1.NodeDiskPressure)
		pressure, evicted = pressure || now, 0
		for _, pod := range pods {
			if err := n.Refresh(ctx, pod); err != nil {
				return err
			}
			if node.Evicted(pod) {
				evicted++
			}
		}
		if pressure && evicted == len(pods) || !now && time.Since(start) > evictionRound {
			return nil
		}
		return fmt.Errorf("DiskPressure is %t and %d pods are evicted", now, evicted)
	})
	return pressure, evicted, err
}
