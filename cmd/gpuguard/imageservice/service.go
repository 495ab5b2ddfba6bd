// Package imageservice is the "gpuguard gate" daemon. It runs the gate as kubelet's image service.
package imageservice

import (
	"context"
	"os"
	"runtime/debug"
	"sync"

	"github.com/containerd/log"
	"google.golang.org/grpc"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/gate"
	"github.com/gpuguard/gpuguard/storage/history"
)

// gcPercent makes the garbage collector run more often. The gate's heap is small and mostly
// garbage, so this saves memory and costs little time.
const gcPercent = 25

// Run serves the image service until ctx ends.
func Run(ctx context.Context, source *config.Source) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	listener, err := listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	starts := startLog(paths.GateStarts)
	crashing := starts.record(ctx)

	cfg := source.Current(ctx)
	upstream, err := containerd.Dial(cfg.UpstreamSocket())
	if err != nil {
		return err
	}
	defer upstream.Close()
	// Share one connection if containerd is the upstream. After a restart of containerd,
	// the gate can then check pulls as soon as it can forward them.
	containerdConn := upstream
	if cfg.UpstreamSocket() != cfg.Containerd.Address {
		containerdConn, err = containerd.Dial(cfg.Containerd.Address)
		if err != nil {
			return err
		}
		defer containerdConn.Close()
	}

	var (
		server  *grpc.Server
		tasks   sync.WaitGroup
		records = journal.NodeQueue()
	)
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if crashing {
		log.G(ctx).Error("the gate keeps crashing, so it only forwards and reserves nothing; restart it to enable Reserve again")
		server = gate.NewPassthroughServer(upstream)
	} else {
		admission := NewAdmission(ctx, containerdConn, source.Current)
		admission.Record = records.Add
		admission.LedgerPath = paths.Ledger
		server = admission.Server(ctx, upstream)
		tasks.Go(func() { admission.Watch(ctx) })
	}
	tasks.Go(func() { notifySystemd(ctx) })
	// Stop without waiting for the pulls in flight. A pull can take an hour, and kubelet has
	// no image service until the next gate has started. Kubelet retries a cancelled pull.
	context.AfterFunc(ctx, server.Stop)
	log.G(ctx).WithFields(log.Fields{"socket": paths.GateSocket, "upstream": cfg.UpstreamSocket()}).Info("the gate is serving")
	err = server.Serve(listener)
	if ctx.Err() == nil {
		// The server has stopped by itself. That counts as a crash, so the start log stays.
		return err
	}
	starts.clear(ctx)
	tasks.Wait()
	return records.Flush(context.WithoutCancel(ctx))
}

// NewAdmission returns the admission logic for this node. The result writes no journal entries
// and no ledger file, unless the caller sets Record and LedgerPath.
func NewAdmission(
	ctx context.Context, containerdConn *grpc.ClientConn, loadConfig func(context.Context) config.Config,
) *gate.Admission {
	reader := &kubeletReader{}
	go kubeapi.KeepCredentialsFresh(ctx, func() (*kubeapi.Client, error) { return reader.client(ctx, loadConfig(ctx)) })
	return &gate.Admission{
		Containerd: containerdConn,
		Config:     loadConfig,
		NodeConfig: reader.nodeConfig,
		Cluster:    reader.cluster,
		Record:     func(context.Context, journal.Entry) {},
		History:    history.Open(ctx, paths.PullHistory),
	}
}
