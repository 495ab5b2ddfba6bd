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

// Sandbox is one whose sandbox runs.
type Sandbox struct {
	workload.Pod

	// Guarded is set if it runs under gpuguard's shim, and Privileged if any of its containers is.
	Guarded    bool `json:"guarded"`
	Privileged bool `json:"privileged"`

	SandboxID string `json:"-"`
	// PID is the pause container's.
	PID int `json:"-"`
	// InspectErr is why PID and Privileged are not known.
	InspectErr error `json:"-"`

	ready bool
}

// ListSandboxes lists the running pods by name.
func ListSandboxes(ctx context.Context, conn *grpc.ClientConn) ([]Sandbox, error) {
	runtime := cri.NewRuntimeServiceClient(conn)
	readyOnly := &cri.PodSandboxFilter{State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY}}
	pods, err := listSandboxes(ctx, runtime, readyOnly)
	if err != nil {
		return nil, err
	}
	// A handler may have changed since a pod began, so the processes are asked.
	shims := RunningShimIDs()
	var asking errgroup.Group
	asking.SetLimit(maxParallelInspections)
	for i := range pods {
		pod := &pods[i]
		pod.Guarded = slices.Contains(shims, pod.SandboxID)
		asking.Go(func() error {
			pod.InspectErr = pod.inspect(ctx, runtime)
			return nil
		})
	}
	err = asking.Wait()
	pods = slices.DeleteFunc(pods, func(pod Sandbox) bool { return status.Code(pod.InspectErr) == codes.NotFound })
	slices.SortFunc(pods, func(a, b Sandbox) int { return cmp.Compare(a.String(), b.String()) })
	return pods, err
}

// listSandboxes returns what CRI's list call says about each sandbox. It contacts no shim.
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

// inspect has containerd ask the pod's shim, which may be stuck.
func (p *Sandbox) inspect(ctx context.Context, runtime cri.RuntimeServiceClient) error {
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	reply, err := runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: p.SandboxID, Verbose: true})
	// A shim that is its own sandboxer, as those of virtual machines are, need not say more.
	text, said := reply.GetInfo()["info"]
	if !said {
		return err
	}
	var info struct {
		PID    int                   `json:"pid"`
		Config *cri.PodSandboxConfig `json:"config"`
	}
	err = json.Unmarshal([]byte(text), &info)
	p.PID, p.Privileged = info.PID, info.Config.GetLinux().GetSecurityContext().GetPrivileged()
	return err
}
