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

// measureTime leaves a shim, which waits for a second, time for the answer.
const measureTime = 800 * time.Millisecond

// PodWrites counts what kubelet's own message leaves out: emptyDirs and an image's volumes.
func (a *agent) PodWrites(ctx context.Context, request *api.Pod) (*api.PodWritesResponse, error) {
	// All of the pod's containers ask at once.
	reply, err, _ := a.measurements.Do(request.GetUid(), func() (any, error) {
		ctx, cancel := context.WithTimeout(ctx, measureTime)
		defer cancel()
		use, err := a.measurePod(ctx, request.GetUid())
		return &api.PodWritesResponse{Bytes: use.Written, Partial: use.Partial}, err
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
	return poduse.Meter{Store: store, KubeletRoot: a.nodeConfig().KubeletRoot}.Measure(ctx, []containerd.Pod{pod})[0], nil
}
