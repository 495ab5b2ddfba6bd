// Package imageservice runs the gate as a service of the node.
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
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/gate"
	"github.com/gpuguard/gpuguard/storage/history"
)

// gcPercent trades a little time for memory: the gate's heap is small, and mostly garbage.
const gcPercent = 25

// Run serves until ctx ends.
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
	crashing := starts.note(ctx)

	settings := source.Current(ctx)
	upstream, err := containerd.Dial(settings.UpstreamSocket())
	if err != nil {
		return err
	}
	defer upstream.Close()
	// On one connection, the gate can judge a pull as soon as it can pass one on.
	containerdConn := upstream
	if settings.UpstreamSocket() != settings.Containerd.Address {
		if containerdConn, err = containerd.Dial(settings.Containerd.Address); err != nil {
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
		log.G(ctx).Error("the gate keeps crashing, so it only forwards and reserves nothing; restart it to end that")
		server = gate.NewPassthroughServer(upstream)
	} else {
		admission := NewAdmission(ctx, containerdConn, source.Current)
		admission.Record, admission.LedgerPath = records.Add, paths.Ledger
		server = admission.Server(ctx, upstream)
		tasks.Go(func() { admission.Watch(ctx) })
	}
	tasks.Go(func() { answerSystemd(ctx) })
	// A pull can take an hour, and kubelet has no image service until the next
	// gate is up. It tries a cancelled pull again.
	context.AfterFunc(ctx, server.Stop)
	log.G(ctx).WithFields(log.Fields{"socket": paths.GateSocket, "upstream": settings.UpstreamSocket()}).Info("the gate is serving")
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	starts.clear(ctx)
	tasks.Wait()
	return records.Flush(context.WithoutCancel(ctx))
}

// NewAdmission returns one for this node that records and saves nothing.
func NewAdmission(ctx context.Context, containerdConn *grpc.ClientConn, settings func(context.Context) config.Config) *gate.Admission {
	kubernetes := &kubernetes{}
	return &gate.Admission{
		Containerd: containerdConn,
		Config:     settings,
		NodeConfig: kubernetes.facts,
		Cluster:    kubernetes.cluster,
		Record:     func(context.Context, journal.Entry) {},
		History:    history.Open(ctx, paths.PullHistory),
	}
}
