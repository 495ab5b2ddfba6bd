package gate

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/storage/estimate"
)

// podImagesLifetime is how long the list of the pods' images is used. The removal of images must not wait for the API server at each step.
const podImagesLifetime = 5 * time.Second

// podImageCache has the images that the node's pods name.
type podImageCache struct {
	// mu guards the fields below. It is held during a call to the API server.
	mu      sync.Mutex
	names   map[string]bool
	askedAt time.Time
}

// imagesOfPods returns the normalized names of the images that the node's pods name.
// While the API server is away, it returns the last known names.
func (a *Admission) imagesOfPods(ctx context.Context, layout *storageLayout) map[string]bool {
	cache := &a.podImages
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if time.Since(cache.askedAt) < podImagesLifetime {
		return cache.names
	}
	pods, known := a.nodePods(ctx, layout, nil)
	cache.askedAt = time.Now()
	if !known {
		return cache.names
	}
	cache.names = map[string]bool{}
	for _, pod := range pods {
		if kubeapi.IsLeaving(&pod) {
			continue
		}
		for _, name := range imagesOf(&pod) {
			cache.names[name] = true
		}
	}
	return cache.names
}

// imagesOf returns the normalized names of the images of a pod's containers and volumes.
func imagesOf(pod *corev1.Pod) (names []string) {
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		names = append(names, normalizeImage(container.Image))
	}
	for _, container := range pod.Spec.EphemeralContainers {
		names = append(names, normalizeImage(container.Image))
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil {
			names = append(names, normalizeImage(volume.Image.Reference))
		}
	}
	return names
}

// normalizeImage returns the name under which containerd stores an image. It returns an image ID unchanged.
func normalizeImage(image string) string {
	if _, err := digest.Parse(image); err == nil {
		return image
	}
	name, err := estimate.Normalize(image)
	if err != nil {
		return image
	}
	return name
}
