package imagestore

import (
	"context"
	"path/filepath"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Pod is a pod that has a sandbox on the node.
type Pod struct {
	workload.Pod

	Ready      bool
	Containers []string
}

// Pods lists the node's pods by their UIDs.
func (s *Store) Pods(ctx context.Context) (map[string]Pod, error) {
	runtime := cri.NewRuntimeServiceClient(s.conn)
	sandboxes, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	containers, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{})
	if err != nil {
		return nil, err
	}
	pods := map[string]Pod{}
	for _, sandbox := range sandboxes.GetItems() {
		name := sandbox.GetMetadata()
		pod := pods[name.GetUid()]
		pod.Pod = workload.Pod{Namespace: name.GetNamespace(), Name: name.GetName(), UID: name.GetUid()}
		pod.Ready = pod.Ready || sandbox.GetState() == cri.PodSandboxState_SANDBOX_READY
		for _, container := range containers.GetContainers() {
			if container.GetPodSandboxId() == sandbox.GetId() {
				pod.Containers = append(pod.Containers, container.GetId())
			}
		}
		pods[pod.UID] = pod
	}
	return pods, nil
}

// WritableLayer returns what a container has written to its root filesystem.
func (s *Store) WritableLayer(ctx context.Context, container string) (int64, error) {
	usage, err := s.snapshots.Usage(inCRI(ctx), container)
	return usage.Size, ignoreNotFound(err)
}

// VolumesDir returns the place of the volumes that a container's image declares,
// such as docker:dind's /var/lib/docker. Kubelet counts them against no pod.
func (s *Store) VolumesDir(container string) string {
	return filepath.Join(filepath.Dir(s.ContentRoot), "io.containerd.grpc.v1.cri", "containers", container, "volumes")
}
