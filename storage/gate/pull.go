package gate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/log"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/watchdog"
)

// maxAttempts bounds the restarts of a pull that outran the removal of images.
const maxAttempts = 6

// pull is one attempt at an image.
type pull struct {
	image string
	auth  *cri.AuthConfig
	pod   workload.Pod
	// fromAPI is set if the pod is one of the API server's, and not a static one or crictl's.
	fromAPI bool
	config  config.Config
	started time.Time
	// restarted is set if it follows an attempt that was cancelled.
	// initialAllowance is the space that image GC frees for it up front, based on what that attempt wrote.
	restarted        bool
	initialAllowance ledger.Need
	// stallTimeout is 0 for a pull that is never cancelled as stalled.
	stallTimeout time.Duration
	// root is set for a pull that came through the verifier.
	root ocispec.Descriptor
	// cancel is nil for a pull that the gate does not proxy.
	cancel context.CancelCauseFunc
	ended  chan struct{}

	// Admission sets these, and they do not change once the pull is admitted.
	layout    *storageLayout
	plan      estimate.Plan
	need      ledger.Need
	request   ledger.Requests
	exemption ledger.Exemption
	decision  ledger.Decision
	budgets   []ledger.Budget
	release   func()

	// pullTracker.mu guards the remaining fields.
	admitted bool
	// watched is set while containerd is being asked for it.
	watched bool
	// pulled is set when containerd has finished the pull.
	pulled bool
	// abandoned is set when the pull's pod has gone.
	abandoned bool
	// headroom is the least space above each eviction threshold that this or a later admission left.
	headroom map[eviction.FilesystemID]ledger.Item
	progress watchdog.Progress
	// peakWritten is the most that the pull has really written, and writes is set once it has begun on a layer.
	peakWritten ledger.Need
	writes      bool
	stopped     *stop
}

func newPull(request *cri.PullImageRequest, cfg config.Config) *pull {
	sandbox := request.GetSandboxConfig()
	name := sandbox.GetMetadata()
	return &pull{
		image:    request.GetImage().GetImage(),
		auth:     request.GetAuth(),
		pod:      workload.Pod{Namespace: name.GetNamespace(), Name: name.GetName(), UID: name.GetUid()},
		fromAPI:  sandbox.GetAnnotations()["kubernetes.io/config.source"] == "api",
		config:   cfg,
		started:  time.Now(),
		ended:    make(chan struct{}),
		headroom: map[eviction.FilesystemID]ledger.Item{},
	}
}

func (p *pull) logging(ctx context.Context) context.Context {
	fields := log.Fields{"image": p.image}
	if p.pod.Name != "" {
		fields["pod"] = p.pod.String()
	}
	return log.WithLogger(ctx, log.G(ctx).WithFields(fields))
}

// claim returns the claim for a need of the pull. No pod's request counts against a small or critical pull.
func (p *pull) claim(need ledger.Need) ledger.Claim {
	claim := ledger.Claim{Need: need, Exemption: p.exemption}
	if !p.exemption.Small && !p.exemption.Critical {
		claim.Requests = p.request
	}
	return claim
}

func (p *pull) viaVerifier() bool { return p.root.Digest != "" }

func (p *pull) audited() bool { return p.config.Reserve.Mode == config.Audit }

// sizeUnknown reports whether the pull may write what its need does not name.
func (p *pull) sizeUnknown() bool {
	for _, layer := range p.plan.Layers {
		if layer.Lazy && !layer.Present {
			return true
		}
	}
	return p.plan.Digest == "" || p.plan.Partial
}

// handlePull admits, forwards and watches one of kubelet's pulls, and restarts it if it outruns image GC.
func (a *Admission) handlePull(ctx context.Context, request *cri.PullImageRequest, send sender) error {
	var initialAllowance ledger.Need
	for attempt := 1; ; attempt++ {
		p := newPull(request, a.Config(ctx))
		if p.config.Reserve.Mode == config.Off {
			return send(ctx)
		}
		p.restarted, p.initialAllowance, p.stallTimeout = attempt > 1, initialAllowance, a.stallTimeout(p)
		ctx := p.logging(ctx)
		err := a.attempt(ctx, p, send)
		stopped, cancelled := errors.AsType[*stop](err)
		if !cancelled {
			return err
		}
		if !stopped.outranImageGC(p) || attempt == maxAttempts {
			return ownError(a.explain(ctx, p, stopped))
		}
		log.G(ctx).Info("the pull outran the removal of unused images; starting it again")
		a.awaitCleanUp(ctx, p)
		a.tracker.locked(func() { initialAllowance = doubled(ledger.Union(p.peakWritten, p.initialAllowance)) })
	}
}

// attempt returns a [*stop] if the gate cancelled the pull.
func (a *Admission) attempt(ctx context.Context, p *pull, send sender) error {
	pulling, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	p.cancel = cancel
	if refusal := a.admit(ctx, p); refusal != nil {
		return ownError(refusal)
	}
	defer a.releasePull(p)
	if p.decision.NeedsImageGC {
		a.freeSpace(ctx)
	}
	a.tracker.watch(p)
	go a.followPod(pulling, p)

	err := send(pulling)
	if stopped, cancelled := errors.AsType[*stop](context.Cause(pulling)); cancelled && err != nil {
		a.learnFromStop(ctx, p, stopped)
		return stopped
	}
	if err == nil {
		a.finish(ctx, p)
	} else if status.Code(err) == codes.Unavailable && !p.audited() {
		go a.removeOrphans(context.WithoutCancel(ctx), p, time.Now())
	}
	return err
}

// finish records a successful pull, and restores the margin that it has used.
func (a *Admission) finish(ctx context.Context, p *pull) {
	if len(p.need) == 0 {
		return
	}
	if p.decision.NeedsImageGC {
		// Where containerd discards blobs, their space is about to be free.
		_ = p.layout.store.CollectGarbage(ctx)
		a.tracker.markPulled(p)
		a.freeSpace(ctx)
	}
	a.learnSizes(ctx, p)
}

// releasePull ends a pull's reservation.
func (a *Admission) releasePull(p *pull) {
	if p.release != nil {
		p.release()
	}
	a.tracker.remove(p)
	close(p.ended)
}

func (p *pull) snapshotsSince() map[ledger.Key]time.Time {
	since := map[ledger.Key]time.Time{}
	for key := range p.need {
		if key.Snapshot {
			since[key] = p.started
		}
	}
	return since
}

// report logs what befell a pull, and journals it for the pod's owner.
func (a *Admission) report(ctx context.Context, p *pull, entry journal.Entry) {
	log.G(ctx).Warn(entry.Message)
	// crictl and ctr pull for no pod.
	if entry.Pod = p.pod; p.pod.Name != "" {
		a.Record(ctx, entry)
	}
}

func (a *Admission) reportAudit(ctx context.Context, p *pull, format string, args ...any) {
	a.report(ctx, p, journal.Entry{Kind: journal.KindAudit, Message: "audit: would " + fmt.Sprintf(format, args...)})
}

func doubled(need ledger.Need) ledger.Need {
	twice := ledger.Need{}
	for key, item := range need {
		twice[key] = ledger.Item{Device: item.Device, Bytes: 2 * item.Bytes, Inodes: 2 * item.Inodes}
	}
	return twice
}
