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
	fromAPI  bool
	settings config.Config
	started  time.Time
	// restarted is set if it follows an attempt that was cancelled, and headStart is the room which that has earned it.
	restarted bool
	headStart ledger.Need
	// stallTimeout is 0 for a pull that is never cancelled as stalled.
	stallTimeout time.Duration
	// root is set for a pull that came through the verifier.
	root ocispec.Descriptor
	// cancel is nil for a pull that the gate does not carry.
	cancel context.CancelCauseFunc
	ended  chan struct{}

	// Admission sets these, and they do not change once the pull is admitted.
	site    *site
	plan    estimate.Plan
	need    ledger.Need
	request ledger.Requests
	grant   ledger.Decision
	budgets []ledger.Budget
	release func()

	// The flight's lock guards the rest.
	admitted bool
	// watched is set while containerd is being asked for it.
	watched bool
	// promised is set once it has landed, to the pods' requests that are to be made room for.
	promised *ledger.Requests
	// spare is the least that any admission since has left over each floor.
	spare    map[eviction.FilesystemID]ledger.Item
	progress watchdog.Progress
	// proven is the most that the pull has really written, and writes is set once it has begun on a layer.
	proven  ledger.Need
	writes  bool
	stopped *stop
}

func newPull(request *cri.PullImageRequest, settings config.Config) *pull {
	sandbox := request.GetSandboxConfig()
	name := sandbox.GetMetadata()
	return &pull{
		image:    request.GetImage().GetImage(),
		auth:     request.GetAuth(),
		pod:      workload.Pod{Namespace: name.GetNamespace(), Name: name.GetName(), UID: name.GetUid()},
		fromAPI:  sandbox.GetAnnotations()["kubernetes.io/config.source"] == "api",
		settings: settings,
		started:  time.Now(),
		ended:    make(chan struct{}),
		spare:    map[eviction.FilesystemID]ledger.Item{},
	}
}

func (p *pull) logging(ctx context.Context) context.Context {
	fields := log.Fields{"image": p.image}
	if p.pod.Name != "" {
		fields["pod"] = p.pod.String()
	}
	return log.WithLogger(ctx, log.G(ctx).WithFields(fields))
}

func (p *pull) viaVerifier() bool { return p.root.Digest != "" }

func (p *pull) audited() bool { return p.settings.Reserve.Mode == config.Audit }

// blind reports whether the pull may write what its need does not name.
func (p *pull) blind() bool {
	for _, layer := range p.plan.Layers {
		if layer.Lazy && !layer.Present {
			return true
		}
	}
	return p.plan.Digest == "" || p.plan.Partial
}

// carry sees one of kubelet's pulls through.
func (a *Admission) carry(ctx context.Context, request *cri.PullImageRequest, send sender) error {
	var headStart ledger.Need
	for attempt := 1; ; attempt++ {
		p := newPull(request, a.Config(ctx))
		if p.settings.Reserve.Mode == config.Off {
			return send(ctx)
		}
		p.restarted, p.headStart, p.stallTimeout = attempt > 1, headStart, a.stallTimeout(p)
		ctx := p.logging(ctx)
		err := a.attempt(ctx, p, send)
		stopped, cancelled := errors.AsType[*stop](err)
		if !cancelled {
			return err
		}
		if !stopped.forWantOfRemoval(p) || attempt == maxAttempts {
			return ownError(a.explain(ctx, p, stopped))
		}
		log.G(ctx).Info("the pull outran the removal of unused images; starting it again")
		a.awaitCleanUp(ctx, p)
		a.flight.locked(func() { headStart = doubled(ledger.Union(p.proven, p.headStart)) })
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
	defer a.leave(p)
	if p.grant.NeedsImageGC {
		a.makeRoom(ctx)
	}
	a.flight.watch(p)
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

// finish records a pull that has landed, and frees the rest of what it and its pod were promised.
func (a *Admission) finish(ctx context.Context, p *pull) {
	if len(p.need) == 0 {
		return
	}
	if p.grant.NeedsImageGC {
		// Where containerd discards blobs, their room is about to be free.
		_ = p.site.store.Collect(ctx)
		// The pods have written since the admission.
		a.flight.promise(p, a.requests(ctx, p))
		a.makeRoom(ctx)
	}
	a.learnSizes(ctx, p)
}

// leave ends a pull's reservation.
func (a *Admission) leave(p *pull) {
	if p.release != nil {
		p.release()
	}
	a.flight.remove(p)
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
