// Package agent is the node service that connects the shims with Kubernetes. The shims do not
// depend on it: without the agent, pods still start, are fenced and get their checkpoint signal.
package agent

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sync/singleflight"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent/drain"
	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent/metrics"
	"github.com/gpuguard/gpuguard/hooks/notice/source"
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
	// ctx ends when the agent exits. RPC handlers use it for work that continues after they return.
	ctx          context.Context
	config       *config.Source
	scanner      *nvml.Scanner
	publisher    source.Publisher
	clients      kubelet.APIClientCache
	journalQueue *journal.Queue
	metrics      *metrics.Metrics
	drainer      *drain.Drainer

	// outbox sends new Events.
	outbox *outbox
	// backlog sends the Events for journal entries from before the agent started. It is a
	// separate queue so that old Events do not delay new Events.
	backlog *outbox

	cordon cordonState
	stops  stopLog
	claims claimTable
	// measurements merges concurrent PodWrites calls. The key is the pod's UID.
	measurements singleflight.Group

	// kubeletMu guards kubelet. No other lock is taken and no I/O is done while it is held.
	kubeletMu sync.Mutex
	kubelet   kubelet.Kubelet
}

func newAgent(ctx context.Context, configSource *config.Source) *agent {
	a := &agent{
		ctx:          ctx,
		config:       configSource,
		scanner:      newScanner(ctx, configSource),
		publisher:    source.Publisher{Store: paths.Notices, ShimSockets: paths.ShimSockets},
		journalQueue: journal.NodeQueue(),
		metrics:      metrics.New(configSource),
		kubelet:      kubelet.Kubelet{NodeConfig: eviction.LoadNodeConfig(paths.NodeConfig)},
	}
	a.drainer = a.newDrainer()
	a.outbox = newOutbox(a.createEvent)
	a.backlog = newOutbox(a.createEvent)
	return a
}

// Run runs the agent until stopCtx ends. If the machine is shutting down at that time, the agent
// keeps running until the workloads have saved their checkpoints or the shutdown time is over.
func Run(stopCtx context.Context, configSource *config.Source) error {
	ctx, cancel := context.WithCancel(context.WithoutCancel(stopCtx))
	defer cancel()
	listener, err := socket.Listen(ctx, paths.AgentSocket)
	if err != nil {
		return err
	}
	defer listener.Close()
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}

	a := newAgent(ctx, configSource)
	context.AfterFunc(stopCtx, func() {
		a.waitForShutdown(ctx)
		cancel()
	})
	api.RegisterAgentService(server, a)

	// Run does not wait for these goroutines, because reading the files of a hung driver can block forever.
	go a.scanner.Watch(ctx)
	go watchDevices(ctx)
	go sweepSocketsPeriodically(ctx)

	// The tasks return no errors. Each task logs its failures and retries, so that it cannot stop the other tasks.
	var tasks sync.WaitGroup
	// The notice sources start first. Reading the node config can take seconds, and a notice cannot wait that long.
	tasks.Go(func() { a.runNoticeSources(ctx) })
	refresher := &nodeConfigRefresher{agent: a}
	refresher.refresh(ctx)
	for _, task := range []func(context.Context){
		refresher.run, a.publishEvents, a.outbox.run, a.backlog.run, a.reconcileCordon, a.runDrainer, a.publishNoticeEvents, a.serveMetrics,
	} {
		tasks.Go(func() { task(ctx) })
	}
	// Run does not wait for this goroutine, because a credential plugin cannot be interrupted.
	go kubeapi.KeepCredentialsFresh(ctx, a.kubeClient)

	serveErr := serveRPCs(ctx, server, listener)
	cancel()
	tasks.Wait()
	flushErr := a.journalQueue.Flush(context.WithoutCancel(ctx))
	return errors.Join(serveErr, flushErr)
}

// serveRPCs serves the shims' calls until ctx ends.
func serveRPCs(ctx context.Context, server *ttrpc.Server, listener net.Listener) error {
	context.AfterFunc(ctx, func() { _ = server.Close() })
	log.G(ctx).WithField("socket", paths.AgentSocket).Info("the agent is serving")
	err := server.Serve(ctx, listener)
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// kubeClient returns an API server client with kubelet's credentials.
func (a *agent) kubeClient() (*kubeapi.Client, error) {
	a.kubeletMu.Lock()
	current := a.kubelet
	a.kubeletMu.Unlock()
	return a.clients.Get(current)
}

// PodDevices returns the devices that kubelet's PodResources API lists for the pod.
func (a *agent) PodDevices(ctx context.Context, pod *api.Pod) (*api.PodDevicesResponse, error) {
	allocations, err := podresources.Allocations(ctx, a.nodeConfig().KubeletRoot, pod.Workload())
	if err != nil {
		return nil, err
	}
	reply := &api.PodDevicesResponse{}
	for _, allocation := range allocations {
		reply.Allocations = append(reply.Allocations, &api.PodDevicesResponse_Allocation{
			Container: allocation.Container,
			Resource:  allocation.Resource,
			Ids:       allocation.IDs,
		})
	}
	return reply, nil
}
