package agent

import (
	"context"
	"fmt"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent/drain"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// kubeletWatchDelay is the time that kubelet is given to act on an eviction. A sync of the pod that began before the
// eviction waits for kubelet's next listing of the containers, which comes every second. That listing must not show the exit.
const kubeletWatchDelay = 2 * time.Second

func (a *agent) newDrainer() *drain.Drainer {
	return drain.New(drain.Env{
		Notices: paths.Notices,
		Mode:    a.drainMode,
		Pods:    shimPods,
		Cluster: func() (drain.Cluster, error) {
			client, err := a.kubeClient()
			if err != nil {
				return nil, err
			}
			return client, nil
		},
		Cordon: a.updateCordon,
		Record: a.journalQueue.Add,
		Evicted: func(ctx context.Context, pod workload.Pod, n notice.Notice) {
			a.recordStopCause(ctx, pod, nil, stoppedByNotice(n.Detail, describeNotice(n)))
		},
	})
}

func (a *agent) runDrainer(ctx context.Context) { a.drainer.Run(ctx, watchDir(ctx, paths.Notices)) }

func (a *agent) drainMode(ctx context.Context, n notice.Notice) config.Drain {
	cfg := a.config.Current(ctx)
	leftToKubelet := n.IsShutdown() && a.nodeConfig().ShutdownGrace.Duration > 0
	if cfg.Checkpoint.Mode != config.Enforce || leftToKubelet {
		return config.DrainOff
	}
	return cfg.Notices.Drain
}

func shimPods(ctx context.Context) []*api.PodStatusResponse {
	statuses, err := api.CallShims(ctx, paths.ShimSockets, func(shim api.ShimService) (*api.PodStatusResponse, error) {
		return shim.PodStatus(ctx, &api.PodStatusRequest{})
	})
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot read the status of every shim's pod")
	}
	return statuses
}

// PodInterrupted sets the pod's DisruptionTarget condition, which a Job's podFailurePolicy can match.
// If a notice is the cause and kubelet would restart the container on this node, it also evicts the pod.
func (a *agent) PodInterrupted(ctx context.Context, request *api.PodInterruptedRequest) (*api.PodInterruptedResponse, error) {
	pod := request.GetPod().Workload()
	if !request.GetWithoutNotice() {
		a.recordStopCause(a.ctx, pod, nil, stoppedByNotice(journal.Detail(request.GetDetail()), request.GetMessage()))
	}
	// The calls use a.ctx, because they must complete even if the shim's call times out.
	return kubeapi.CallWithContext(ctx, func() (*api.PodInterruptedResponse, error) {
		client, err := a.kubeClient()
		if err != nil {
			return &api.PodInterruptedResponse{}, err
		}
		err = client.MarkDisrupted(a.ctx, pod, request.GetMessage())
		if !request.GetWithoutNotice() && a.drainer.Interrupted(a.ctx, pod, request.GetStandingSource()) {
			clock.Sleep(ctx, kubeletWatchDelay)
		}
		return &api.PodInterruptedResponse{}, err
	})
}

func stoppedByNotice(detail journal.Detail, message string) stopStatus {
	return stopStatus{cause: journal.CauseNotice, detail: detail, message: message, final: true}
}

func describeNotice(n notice.Notice) string {
	return fmt.Sprintf("notice from %s: %q", n.Source, n.Reason)
}

// attributeToNotice makes an active notice the cause of an eviction, whether the agent or another program has asked for it.
func (a *agent) attributeToNotice(status stopStatus) stopStatus {
	if status.detail != journal.DetailDrain {
		return status
	}
	if active := a.drainer.ActiveNotices(); len(active) > 0 {
		status.cause = journal.CauseNotice
		status.detail = active[0].Detail
		status.message = describeNotice(active[0]) + "; " + status.message
	}
	return status
}
