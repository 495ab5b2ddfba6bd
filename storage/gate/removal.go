package gate

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/reclaim"
)

// inUsePeriod is how often the images of containers are noted as used.
const inUsePeriod = time.Minute

// removal keeps the removal of an image apart from kubelet's asking for it.
type removal struct {
	// gcMu guards no field. It serializes freeSpace, and is held across calls to containerd.
	// Lock order: gcMu, then mu, then either the History's lock or pullTracker.mu.
	gcMu sync.Mutex

	// mu guards the fields below. It is never held across a call to containerd.
	mu sync.Mutex
	// image is the one that is being removed, until done is closed.
	image string
	done  chan struct{}
	// ended counts the removals so far.
	ended int
}

func (r *removal) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ended
}

// since waits for a removal in progress, and reports whether any has ended since a count.
func (r *removal) since(ctx context.Context, count int) bool {
	r.mu.Lock()
	removing, done := r.image != "", r.done
	r.mu.Unlock()
	if removing {
		select {
		case <-done:
		case <-ctx.Done():
			return false
		}
	}
	return r.count() != count
}

// imageAskedFor notes that kubelet is about to use an image. If that is being
// removed, it waits until it is gone, and reports false.
func (a *Admission) imageAskedFor(ctx context.Context, id string) (stays bool) {
	a.removal.mu.Lock()
	removing, done := a.removal.image == id, a.removal.done
	a.History.RecordUse(id, time.Now())
	a.removal.mu.Unlock()
	if removing {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	return !removing
}

// pinKeptImages reports the images in reserve.keep_images as pinned, so that kubelet does not remove them either.
func (a *Admission) pinKeptImages(ctx context.Context, images []*cri.Image) {
	reserve := a.Config(ctx).Reserve
	if reserve.Mode != config.Enforce {
		return
	}
	policy := reclaim.Policy{Keep: reserve.KeepImages}
	for _, image := range images {
		if policy.Keeps(reclaim.Image{ID: image.GetId(), Names: slices.Concat(image.GetRepoTags(), image.GetRepoDigests())}) {
			image.Pinned = true
		}
	}
}

// noteImagesInUse keeps the image of a long-running container from looking unused as soon as the container exits.
func (a *Admission) noteImagesInUse(ctx context.Context) {
	for clock.Sleep(ctx, inUsePeriod) {
		asking, cancel := context.WithTimeout(ctx, containerdTimeout)
		used, _ := imagestore.ImagesInUse(asking, a.Containerd)
		cancel()
		for id := range used {
			a.History.RecordUse(id, time.Now())
		}
	}
}

func (a *Admission) remove(ctx context.Context, p *pull, s step) error {
	image, done := s.image, make(chan struct{})
	a.removal.mu.Lock()
	asked := a.History.LastUsed(image.ID).After(image.LastUsed)
	for key := range a.tracker.wantedLayers() {
		_, wanted := s.frees[key]
		asked = asked || wanted
	}
	if !asked {
		a.removal.image, a.removal.done = image.ID, done
	}
	a.removal.mu.Unlock()
	if asked {
		return nil
	}
	err := p.layout.store.RemoveImage(ctx, image.ID)
	a.removal.mu.Lock()
	a.removal.image, a.removal.ended = "", a.removal.ended+1
	a.removal.mu.Unlock()
	close(done)
	if err != nil {
		return err
	}
	var freed int64
	for _, item := range s.frees {
		freed += item.Bytes
	}
	log.G(ctx).WithFields(log.Fields{"removed": image.Name(), "lastUsed": image.LastUsed.UTC().Format(time.RFC3339), "freed": units.Bytes(freed)}).Info("removed an unused image")
	// The image may be another tenant's, so the pod is not told its name.
	go a.emit(context.WithoutCancel(ctx), p, kubeapi.Event{Reason: "ImageRemoved", Message: fmt.Sprintf("removed an unused image of %s to make room for %q", units.Bytes(freed), p.image)})
	return nil
}
