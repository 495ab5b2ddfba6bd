// Package poduse measures how much each pod has written to the node's disk.
package poduse

import (
	"cmp"
	"context"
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
			usages[i] = m.measurePod(ctx, pod)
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

func (m Meter) measurePod(ctx context.Context, pod containerd.Pod) Usage {
	dirs := []string{filepath.Join(podLogsDir, pod.Namespace+"_"+pod.Name+"_"+pod.UID)}
	for _, container := range pod.Containers {
		dirs = append(dirs, m.Store.VolumesDir(container))
	}
	dirs = append(dirs, filepath.Join(m.KubeletRoot, "pods", pod.UID, "volumes", "kubernetes.io~empty-dir"))

	usage := Usage{Pod: pod.Pod}
	for _, dir := range dirs {
		usage.Written += treeSize(ctx, dir)
	}
	for _, container := range pod.Containers {
		written, err := m.Store.WritableLayer(ctx, container)
		usage.Written += written
		if err != nil {
			usage.Partial = true
		}
	}
	if ctx.Err() != nil && len(pod.Containers) > 0 {
		usage.Partial = true
	}
	return usage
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
