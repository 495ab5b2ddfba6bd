package gate

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/lru"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/history"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Cluster is what the gate asks of the API server.
type Cluster interface {
	NodePods(ctx context.Context, only *workload.Pod) ([]corev1.Pod, error)
	Evict(context.Context, workload.Pod) error
	CreateEvent(context.Context, kubeapi.Event) error
}

// Admission decides which pulls fit, and sees them through.
type Admission struct {
	Containerd *grpc.ClientConn
	Config     func(context.Context) config.Config
	NodeConfig func(context.Context, config.Config) eviction.NodeConfig
	Record     func(context.Context, journal.Entry)

	// The rest is optional.

	// Cluster returns nil while there is no way to the API server.
	Cluster func(context.Context, config.Config) Cluster
	History *history.History
	// LedgerPath is the file that carries the verifier's reservations over a restart.
	LedgerPath string

	once          sync.Once
	estimator     *estimate.Estimator
	ledger        ledger.Ledger
	tracker       *pullTracker
	removal       removal
	verifierPulls verifierPulls
	podImages     podImageCache
	// lastWatchdogInterval is the watchdog's latest poll interval, in nanoseconds.
	lastWatchdogInterval atomic.Int64
	lastLayout           atomic.Pointer[storageLayout]
	// stalls counts how often each image's pull was cancelled as stalled.
	stalls *lru.Cache
	// nodeKnown is set once the API server has listed a pod under the node's name.
	nodeKnown atomic.Bool
	// evictMu guards no field. It serializes evictForReschedule, and is held across calls to the
	// API server. No other lock of this package is taken under it. The locks of the History,
	// the journal queue and the Cluster callback are.
	evictMu sync.Mutex
}

func (a *Admission) prepare(ctx context.Context) {
	a.once.Do(func() {
		a.estimator, a.tracker, a.stalls = estimate.New(), newPullTracker(), lru.New(rememberedStalls)
		if a.History == nil {
			a.History = history.Open(ctx, "")
		}
		if a.Cluster == nil {
			a.Cluster = func(context.Context, config.Config) Cluster { return nil }
		}
	})
}

// Server returns the whole gate, in front of upstream. [Admission.Watch] has to run beside it.
func (a *Admission) Server(ctx context.Context, upstream *grpc.ClientConn) *grpc.Server {
	a.prepare(ctx)
	a.restoreVerifierPulls(ctx)
	p := proxy{upstream: upstream, handlers: api.Handlers{}}
	p.onPull(a.handlePull, func(imageID string) { a.History.RecordUse(imageID, time.Now()) })
	p.onImageStatus(a.imageAskedFor)
	p.onListImages(a.pinKeptImages)
	api.StatusMethod.Handle(p.handlers, func(ctx context.Context, _ struct{}) (api.Status, error) { return a.Status(ctx) })
	api.BudgetMethod.Handle(p.handlers, func(ctx context.Context, _ struct{}) (api.Status, error) { return a.Budget(ctx) })
	api.EstimateMethod.Handle(p.handlers, a.Estimate)
	api.VerifyMethod.Handle(p.handlers, a.verify)
	return p.server()
}

// Watch follows the pulls in flight and the images in use, until ctx ends.
func (a *Admission) Watch(ctx context.Context) {
	a.prepare(ctx)
	var tasks sync.WaitGroup
	for _, task := range []func(context.Context){a.runWatchdog, a.trackProgress, a.runImageGC, a.noteImagesInUse, a.History.SaveLoop} {
		tasks.Go(func() { task(ctx) })
	}
	tasks.Wait()
}
