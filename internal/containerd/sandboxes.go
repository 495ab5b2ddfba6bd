package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/workload"
)

const (
	maxParallelInspections = 4
	inspectTimeout         = 4 * time.Second
)

// Sandbox is the CRI sandbox of a pod.
type Sandbox struct {
	workload.Pod

	// Guarded is true if the sandbox runs with gpuguard's shim.
	Guarded bool `json:"guarded"`
	// Privileged is true if any container of the pod is privileged.
	Privileged bool `json:"privileged"`

	SandboxID string `json:"-"`
	// PID is the process ID of the pause container.
	PID int `json:"-"`
	// InspectErr is the error from reading PID and Privileged. If it is set, they are unknown.
	InspectErr error `json:"-"`

	ready bool
}

// ListSandboxes returns the ready sandboxes, sorted by the namespace and name of their pods.
func ListSandboxes(ctx context.Context, conn *grpc.ClientConn) ([]Sandbox, error) {
	runtime := cri.NewRuntimeServiceClient(conn)
	readyOnly := &cri.PodSandboxFilter{State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY}}
	sandboxes, err := listSandboxes(ctx, runtime, readyOnly)
	if err != nil {
		return nil, err
	}

	// A handler's config may have changed since a pod started, so Guarded comes from the running shim processes.
	shimIDs := RunningShimIDs()
	var group errgroup.Group
	group.SetLimit(maxParallelInspections)
	for i := range sandboxes {
		sandbox := &sandboxes[i]
		sandbox.Guarded = slices.Contains(shimIDs, sandbox.SandboxID)
		group.Go(func() error {
			sandbox.InspectErr = sandbox.inspect(ctx, runtime)
			return nil
		})
	}
	err = group.Wait()

	wasRemoved := func(sandbox Sandbox) bool { return status.Code(sandbox.InspectErr) == codes.NotFound }
	sandboxes = slices.DeleteFunc(sandboxes, wasRemoved)
	slices.SortFunc(sandboxes, func(a, b Sandbox) int { return cmp.Compare(a.String(), b.String()) })
	return sandboxes, err
}

// listSandboxes returns the sandboxes with only the fields that CRI's ListPodSandbox provides. It contacts no shim.
func listSandboxes(ctx context.Context, runtime cri.RuntimeServiceClient, filter *cri.PodSandboxFilter) ([]Sandbox, error) {
	listing, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
	if err != nil {
		return nil, err
	}
	sandboxes := make([]Sandbox, len(listing.GetItems()))
	for i, item := range listing.GetItems() {
		metadata := item.GetMetadata()
		sandboxes[i] = Sandbox{
			Pod:       workload.Pod{Namespace: metadata.GetNamespace(), Name: metadata.GetName(), UID: metadata.GetUid()},
			SandboxID: item.GetId(),
			ready:     item.GetState() == cri.PodSandboxState_SANDBOX_READY,
		}
	}
	return sandboxes, nil
}

// inspect reads PID and Privileged from the sandbox's verbose status. It has a timeout, because
// containerd queries the pod's shim for the status, and the shim may be stuck.
func (s *Sandbox) inspect(ctx context.Context, runtime cri.RuntimeServiceClient) error {
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	response, err := runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: s.SandboxID, Verbose: true})
	if err != nil {
		return err
	}
	text, hasInfo := response.GetInfo()["info"]
	if !hasInfo {
		// A shim that is its own sandboxer, such as a shim for virtual machines, may return no verbose info.
		return nil
	}

	var info struct {
		PID    int                   `json:"pid"`
		Config *cri.PodSandboxConfig `json:"config"`
	}
	err = json.Unmarshal([]byte(text), &info)
	s.PID = info.PID
	s.Privileged = info.Config.GetLinux().GetSecurityContext().GetPrivileged()
	return err
}
