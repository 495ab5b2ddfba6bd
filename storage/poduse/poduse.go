// Package poduse measures what pods have written to the node's disk.
package poduse

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/imagestore"
)

const (
	podLogs = "/var/log/pods"
	// parallelPods keeps one pod with millions of files from using up the time of all.
	parallelPods = 4
	// fillingShare is the part of a disk from which one pod's writes are worth naming.
	fillingShare = 0.05
)

// Usage is one pod's.
type Usage struct {
	Pod     workload.Pod `json:"pod"`
	Written int64        `json:"written"`
	// Request is its ephemeral-storage request.
	Request int64 `json:"request"`
	// Partial is set if time ran out, so that it has written at least this much.
	Partial bool `json:"partial"`
}

// Unwritten returns what is known to be left of the request. A pod with too
// many files to count may have written all of it.
func (u Usage) Unwritten() int64 {
	if u.Partial {
		return 0
	}
	return max(u.Request-u.Written, 0)
}

// Meter finds pods' files.
type Meter struct {
	Store       *imagestore.Store
	KubeletRoot string
}

// Measure adds up the writable layers, emptyDirs, image volumes and logs of
// each pod. It returns the largest first.
func (m Meter) Measure(ctx context.Context, pods []containerd.Pod) []Usage {
	uses := make([]Usage, len(pods))
	var group errgroup.Group
	group.SetLimit(parallelPods)
	for i, pod := range pods {
		group.Go(func() error {
			uses[i] = m.measure(ctx, pod)
			return nil
		})
	}
	_ = group.Wait()
	slices.SortFunc(uses, func(a, b Usage) int {
		return cmp.Or(cmp.Compare(b.Written, a.Written), cmp.Compare(a.Pod.String(), b.Pod.String()))
	})
	return uses
}

func (m Meter) measure(ctx context.Context, pod containerd.Pod) Usage {
	use := Usage{Pod: pod.Pod}
	dirs := []string{filepath.Join(podLogs, pod.Namespace+"_"+pod.Name+"_"+pod.UID)}
	for _, container := range pod.Containers {
		dirs = append(dirs, m.Store.VolumesDir(container))
	}
	for _, dir := range append(dirs, filepath.Join(m.KubeletRoot, "pods", pod.UID, "volumes", "kubernetes.io~empty-dir")) {
		use.Written += treeSize(ctx, dir)
	}
	for _, container := range pod.Containers {
		written, err := m.Store.WritableLayer(ctx, container)
		use.Written, use.Partial = use.Written+written, use.Partial || err != nil
	}
	use.Partial = use.Partial || ctx.Err() != nil && len(pod.Containers) > 0
	return use
}

// Filling returns the pod that has written the most beyond its request, if that is a real part of the disk.
func Filling(uses []Usage, usage eviction.FilesystemUsage) (Usage, bool) {
	if len(uses) == 0 {
		return Usage{}, false
	}
	worst := slices.MaxFunc(uses, func(a, b Usage) int { return cmp.Compare(a.Written-a.Request, b.Written-b.Request) })
	return worst, worst.Written > worst.Request && float64(worst.Written) >= fillingShare*float64(usage.Capacity)
}

// treeSize is du -x, which returns what it has counted when ctx ends. A pod
// changes the tree meanwhile, so the walk cannot leave it and overlooks errors.
func treeSize(ctx context.Context, dir string) int64 {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return 0
	}
	defer root.Close()
	info, err := root.Stat(".")
	if err != nil {
		return 0
	}
	return subtreeSize(ctx, root, info.Sys().(*syscall.Stat_t).Dev, maxDepth)
}

// maxDepth bounds the descriptors that a walk holds.
const maxDepth = 128

func subtreeSize(ctx context.Context, root *os.Root, device uint64, depth int) (size int64) {
	dir, err := root.Open(".")
	if err != nil {
		return 0
	}
	defer dir.Close()
	for ctx.Err() == nil {
		names, _ := dir.Readdirnames(256)
		if len(names) == 0 {
			break
		}
		for _, name := range names {
			info, err := root.Lstat(name)
			if err != nil || info.Sys().(*syscall.Stat_t).Dev != device {
				continue
			}
			stat := info.Sys().(*syscall.Stat_t)
			if !info.IsDir() {
				// Each name of a file counts for its share, which takes no memory.
				size += stat.Blocks * 512 / max(int64(stat.Nlink), 1)
				continue
			}
			size += stat.Blocks * 512
			// With the dot it must be a directory still: opening a FIFO would block.
			if child, err := root.OpenRoot(name + "/."); err == nil {
				if depth > 0 {
					size += subtreeSize(ctx, child, device, depth-1)
				}
				_ = child.Close()
			}
		}
	}
	return size
}
