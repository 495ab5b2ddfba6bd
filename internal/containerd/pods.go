package containerd

import (
	"context"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Pod is a pod that has a sandbox on the node.
type Pod struct {
	workload.Pod

	Ready      bool
	Containers []string
}

// ListPods lists the node's pods by their UIDs.
func ListPods(ctx context.Context, conn *grpc.ClientConn) (map[string]Pod, error) {
	runtime := cri.NewRuntimeServiceClient(conn)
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
