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

// measureTimeout is short enough for the answer to reach the shim within the grace period of an eviction.
const measureTimeout = 800 * time.Millisecond

// PodWrites returns how many bytes the pod has written, and which storage limit it has passed. The sum
// includes emptyDirs and the volumes that an image declares, which kubelet's eviction message leaves out.
func (a *agent) PodWrites(ctx context.Context, request *api.Pod) (*api.PodWritesResponse, error) {
	// The calls for all containers of a pod arrive at the same time, so they share one measurement.
	reply, err, _ := a.measurements.Do(request.GetUid(), func() (any, error) {
		usage, err := a.measurePod(ctx, request.GetUid())
		reply := &api.PodWritesResponse{Bytes: usage.Total(), Partial: usage.Partial}
		if err != nil {
			return reply, err
		}
		ctx, cancel := context.WithTimeout(ctx, measureTimeout)
		defer cancel()
		if apiPod, _, _ := a.readStopStatus(ctx, request.Workload()); apiPod != nil {
			reply.ExceededLimit = exceededStorageLimit(apiPod, usage)
		}
		return reply, nil
	})
	return reply.(*api.PodWritesResponse), err
}

func (a *agent) measurePod(ctx context.Context, uid string) (poduse.Breakdown, error) {
	ctx, cancel := context.WithTimeout(ctx, measureTimeout)
	defer cancel()
	conn, err := containerd.Dial(a.config.Current(ctx).Containerd.Address)
	if err != nil {
		return poduse.Breakdown{}, err
	}
	defer conn.Close()
	store, err := imagestore.Open(ctx, conn)
	if err != nil {
		return poduse.Breakdown{}, err
	}
	pods, err := containerd.ListPods(ctx, conn)
	if err != nil {
		return poduse.Breakdown{}, err
	}
	pod, found := pods[uid]
	if !found {
		return poduse.Breakdown{}, fmt.Errorf("containerd has no pod with the UID %s", uid)
	}
	return poduse.Meter{Store: store, KubeletRoot: a.nodeConfig().KubeletRoot}.MeasurePod(ctx, pod), nil
}
