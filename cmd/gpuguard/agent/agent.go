// Package agent is the node service that stands between the shims and
// Kubernetes. Pods start, are fenced and get their signal without it.
package agent

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent/metrics"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/nvidia/allocation/podresources"
	"github.com/gpuguard/gpuguard/nvidia/nvml"
)

type agent struct {
	// ctx outlives the calls that start work in the background.
	ctx           context.Context
	config        *config.Source
	scanner       *nvml.Scanner
	clients       kubelet.APIClientCache
	kubeletReader kubelet.ConfigReader
	journalQueue  *journal.Queue
	metrics       *metrics.Metrics
	// backlog has the Events from before the agent's start, so that they delay no new one.
	outbox, backlog *outbox
	stops           stopLog
	measurements    singleflight.Group

	mu      sync.Mutex
	kubelet kubelet.Kubelet
	// claimed holds when each recent task of claim was taken.
	claimed map[string]time.Time
}

// Run serves until stop ends, and in a shutdown until the jobs are done.
func Run(stop context.Context, settings *config.Source) error {
	ctx, end := context.WithCancel(context.WithoutCancel(stop))
	defer end()
	listener, err := socket.Listen(ctx, paths.AgentSocket)
	if err != nil {
		return err
	}
	defer listener.Close()
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	tasks, ctx := errgroup.WithContext(ctx)
	a := &agent{ctx: ctx, config: settings, scanner: newScanner(ctx, settings), journalQueue: journal.NodeQueue(), metrics: metrics.New(settings), claimed: map[string]time.Time{}}
	a.kubelet.NodeConfig = eviction.LoadNodeConfig(paths.NodeConfig)
	a.outbox, a.backlog = newOutbox(a.createEvent), newOutbox(a.createEvent)
	context.AfterFunc(stop, func() {
		a.waitForShutdown(ctx)
		end()
	})
	api.RegisterAgentService(server, a)

	// Not among the tasks: reading the files of a hung driver can block for good.
	go a.scanner.Watch(ctx)
	go watchDevices(ctx)
	go sweepSocketsPeriodically(ctx)
	// First of all: learning can take seconds that a notice does not have.
	tasks.Go(func() error { return a.runNoticeSources(ctx) })
	complete := a.refreshNodeConfig(ctx)
	tasks.Go(func() error { return a.watchNodeConfig(ctx, complete) })
	tasks.Go(func() error { return a.publishEvents(ctx) })
	tasks.Go(func() error { return a.outbox.run(ctx) })
	tasks.Go(func() error { return a.backlog.run(ctx) })
	tasks.Go(func() error { return a.reconcileCordon(ctx) })
	tasks.Go(func() error { return a.publishNotices(ctx) })
	tasks.Go(func() error { return a.serveMetrics(ctx) })
	tasks.Go(func() error {
		context.AfterFunc(ctx, func() { _ = server.Close() })
		log.G(ctx).WithField("socket", paths.AgentSocket).Info("the agent is serving")
		if err := server.Serve(ctx, listener); ctx.Err() == nil {
			return err
		}
		return nil
	})
	return errors.Join(tasks.Wait(), a.journalQueue.Flush(context.WithoutCancel(ctx)))
}

// kubeClient returns an API server client with kubelet's credentials.
func (a *agent) kubeClient() (*kubeapi.Client, error) {
	a.mu.Lock()
	current := a.kubelet
	a.mu.Unlock()
	return a.clients.Get(current)
}

func (a *agent) PodDevices(ctx context.Context, pod *api.Pod) (*api.PodDevicesResponse, error) {
	allocations, err := podresources.Allocations(ctx, a.nodeConfig().KubeletRoot, pod.Workload())
	if err != nil {
		return nil, err
	}
	reply := &api.PodDevicesResponse{}
	for _, allocation := range allocations {
		reply.Allocations = append(reply.Allocations, &api.PodDevicesResponse_Allocation{
			Container: allocation.Container, Resource: allocation.Resource, Ids: allocation.IDs,
		})
	}
	return reply, nil
}
