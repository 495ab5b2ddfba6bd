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

	// Ready is true if at least one of the pod's sandboxes is ready.
	Ready bool
	// Containers has the IDs of the containers in all of the pod's sandboxes.
	Containers []string
	// ContainerNames has the name in the pod's spec for each of those IDs.
	ContainerNames map[string]string
}

// ListPods returns the node's pods, ready or not, keyed by UID.
func ListPods(ctx context.Context, conn *grpc.ClientConn) (map[string]Pod, error) {
	runtime := cri.NewRuntimeServiceClient(conn)
	sandboxes, err := listSandboxes(ctx, runtime, nil)
	if err != nil {
		return nil, err
	}
	containers, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{})
	if err != nil {
		return nil, err
	}

	pods := map[string]Pod{}
	for _, sandbox := range sandboxes {
		pod, known := pods[sandbox.UID]
		if !known {
			pod.ContainerNames = map[string]string{}
		}
		pod.Pod = sandbox.Pod
		pod.Ready = pod.Ready || sandbox.ready
		for _, container := range containers.GetContainers() {
			if container.GetPodSandboxId() == sandbox.SandboxID {
				pod.Containers = append(pod.Containers, container.GetId())
				pod.ContainerNames[container.GetId()] = container.GetMetadata().GetName()
			}
		}
		pods[pod.UID] = pod
	}
	return pods, nil
}
