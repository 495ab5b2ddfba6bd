// Package poduse measures how much each pod has written to the node's disk.
package poduse

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/imagestore"
)

const (
	podLogsDir = "/var/log/pods"
	// parallelPods is the number of pods that are measured at the same time, so that one pod with
	// millions of files does not use up the time for all other pods.
	parallelPods = 4
	// fillingFraction is the fraction of a filesystem that a pod must have written before [Filling] reports the pod.
	fillingFraction = 0.05
)

// Usage is the disk space that one pod uses.
type Usage struct {
	Pod     workload.Pod `json:"pod"`
	Written int64        `json:"written"`
	// Request is the pod's ephemeral-storage request.
	Request int64 `json:"request"`
	// Partial is set if the measurement of a pod with containers timed out, or a writable layer
	// could not be measured. Written is then a lower bound.
	Partial bool `json:"partial"`
}

// Unwritten returns the part of the request that the pod has not yet written. It returns 0 for a partial
// measurement, because a pod with too many files to count may have written all of its request.
func (u Usage) Unwritten() int64 {
	if u.Partial {
		return 0
	}
	return max(u.Request-u.Written, 0)
}

// Meter measures the files of pods.
type Meter struct {
	Store *imagestore.Store
	// KubeletRoot is kubelet's root directory, which has the emptyDir volumes.
	KubeletRoot string
}

// Measure adds up each pod's writable layers, emptyDir volumes, logs, and the volumes that its images declare.
// The result is sorted by Written, largest first. Measure does not set Request.
func (m Meter) Measure(ctx context.Context, pods []containerd.Pod) []Usage {
	usages := make([]Usage, len(pods))
	var group errgroup.Group
	group.SetLimit(parallelPods)
	for i, pod := range pods {
		group.Go(func() error {
			parts := m.MeasurePod(ctx, pod)
			usages[i] = Usage{Pod: pod.Pod, Written: parts.Total(), Partial: parts.Partial}
			return nil
		})
	}
	_ = group.Wait()

	slices.SortFunc(usages, func(a, b Usage) int {
		if a.Written != b.Written {
			return cmp.Compare(b.Written, a.Written)
		}
		return cmp.Compare(a.Pod.String(), b.Pod.String())
	})
	return usages
}

// Breakdown is the disk space that one pod uses, divided in the way that kubelet's limits divide it.
type Breakdown struct {
	// Containers has the logs and the writable layers of each container, by name.
	Containers map[string]int64
	// EmptyDirs has the size of each emptyDir volume, by name.
	EmptyDirs map[string]int64
	// ImageVolumes is the size of the volumes that the pod's images declare. No limit applies to them.
	ImageVolumes int64
	// Partial has the meaning of [Usage.Partial].
	Partial bool
}

// Total returns the sum of all parts.
func (b Breakdown) Total() int64 {
	total := b.ImageVolumes
	for _, sizes := range []map[string]int64{b.Containers, b.EmptyDirs} {
		for _, size := range sizes {
			total += size
		}
	}
	return total
}

// MeasurePod measures the files of one pod.
func (m Meter) MeasurePod(ctx context.Context, pod containerd.Pod) Breakdown {
	usage := Breakdown{Containers: entrySizes(ctx, filepath.Join(podLogsDir, pod.Namespace+"_"+pod.Name+"_"+pod.UID))}
	for _, id := range pod.Containers {
		usage.ImageVolumes += treeSize(ctx, m.Store.VolumesDir(id))
	}
	usage.EmptyDirs = entrySizes(ctx, filepath.Join(m.KubeletRoot, "pods", pod.UID, "volumes", "kubernetes.io~empty-dir"))
	for _, id := range pod.Containers {
		written, err := m.Store.WritableLayer(ctx, id)
		usage.Containers[pod.ContainerNames[id]] += written
		if err != nil {
			usage.Partial = true
		}
	}
	if ctx.Err() != nil && len(pod.Containers) > 0 {
		usage.Partial = true
	}
	return usage
}

// entrySizes returns the size of each entry of a directory, by name. A missing directory has no entries.
func entrySizes(ctx context.Context, dir string) map[string]int64 {
	sizes := map[string]int64{}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		sizes[entry.Name()] = treeSize(ctx, filepath.Join(dir, entry.Name()))
	}
	return sizes
}

// Filling returns the pod that has written the most beyond its request. It returns true only if that pod
// has exceeded its request and has written a significant fraction of the filesystem.
func Filling(usages []Usage, filesystem eviction.FilesystemUsage) (Usage, bool) {
	if len(usages) == 0 {
		return Usage{}, false
	}
	worst := slices.MaxFunc(usages, func(a, b Usage) int {
		return cmp.Compare(a.Written-a.Request, b.Written-b.Request)
	})
	exceedsRequest := worst.Written > worst.Request
	significant := float64(worst.Written) >= fillingFraction*float64(filesystem.Capacity)
	return worst, exceedsRequest && significant
}
