package agent

import (
	"context"
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/poduse"
)

// measureTimeout is short enough for the reply to reach the shim, which waits for one second.
const measureTimeout = 800 * time.Millisecond

// PodWrites returns how many bytes the pod has written. The sum includes emptyDirs and the
// volumes that an image declares, which kubelet's eviction message leaves out.
func (a *agent) PodWrites(ctx context.Context, request *api.Pod) (*api.PodWritesResponse, error) {
	// The calls for all containers of a pod arrive at the same time, so they share one measurement.
	reply, err, _ := a.measurements.Do(request.GetUid(), func() (any, error) {
		ctx, cancel := context.WithTimeout(ctx, measureTimeout)
		defer cancel()
		usage, err := a.measurePod(ctx, request.GetUid())
		return &api.PodWritesResponse{Bytes: usage.Written, Partial: usage.Partial}, err
	})
	return reply.(*api.PodWritesResponse), err
}

func (a *agent) measurePod(ctx context.Context, uid string) (poduse.Usage, error) {
	conn, err := containerd.Dial(a.config.Current(ctx).Containerd.Address)
	if err != nil {
		return poduse.Usage{}, err
	}
	defer conn.Close()
	store, err := imagestore.Open(ctx, conn)
	if err != nil {
		return poduse.Usage{}, err
	}

	pods, err := containerd.ListPods(ctx, conn)
	if err != nil {
		return poduse.Usage{}, err
	}
	pod, found := pods[uid]
	if !found {
		return poduse.Usage{}, fmt.Errorf("containerd has no pod with the UID %s", uid)
	}

	meter := poduse.Meter{Store: store, KubeletRoot: a.nodeConfig().KubeletRoot}
	usages := meter.Measure(ctx, []containerd.Pod{pod})
	return usages[0], nil
}
