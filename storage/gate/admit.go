package gate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	// estimateTimeout bounds the delay that a slow registry adds to a pull.
	estimateTimeout = 20 * time.Second
	// containerdTimeout bounds the calls that are made beside a pull.
	containerdTimeout = 10 * time.Second
)

// admit refuses only on the strength of an estimate. Where it can make none,
// the pull goes on with no reservation. Unless it refuses, the caller calls releasePull.
func (a *Admission) admit(ctx context.Context, p *pull) (refusal error) {
	a.tracker.add(p)
	err := a.reserve(ctx, p)
	shortfall, tooLarge := errors.AsType[*ledger.Shortfall](err)
	if tooLarge {
		refusal = describeRefusal(p, shortfall)
	}
	switch {
	case tooLarge && !p.audited():
		a.releasePull(p)
		a.report(ctx, p, journal.Entry{Kind: journal.KindPullRefused, Cause: journal.CauseImageTooLarge, Message: refusal.Error()})
		go a.evictForReschedule(context.WithoutCancel(ctx), p, refusal)
		return refusal
	case tooLarge:
		a.reportAudit(ctx, p, "refuse: %v", refusal)
	case err != nil:
		log.G(ctx).WithError(err).Warn("cannot tell whether the image fits: pulling it under the watchdog alone")
	case p.decision.NeedsImageGC && p.audited():
		a.reportAudit(ctx, p, "remove unused images to make room for %q", p.image)
		p.decision.NeedsImageGC = false
	}
	if p.release == nil {
		p.release = a.ledger.ReserveUnchecked(p.need)
	}
	a.tracker.admit(p)
	return nil
}

func describeRefusal(p *pull, shortfall *ledger.Shortfall) error {
	refusal := fmt.Errorf("image %q does not fit on this node: %w", p.image, shortfall)
	if slices.ContainsFunc(p.plan.Layers, func(l estimate.Layer) bool { return l.Assumed }) {
		refusal = fmt.Errorf("%w (unpacked sizes are assumed, since the registry did not serve parts of the layers)", refusal)
	}
	return refusal
}

func (a *Admission) reserve(ctx context.Context, p *pull) (err error) {
	// Kubelet can neither start pods nor evict them without its image service.
	defer func() {
		if panicValue := recover(); panicValue != nil {
			err = fmt.Errorf("panic: %v\n%s", panicValue, debug.Stack())
		}
	}()
	// The watchdog applies the same limits as the admission.
	defer func() { p.budgets = p.exemption.Apply(p.budgets) }()
	if err := a.assess(ctx, p); err != nil {
		p.exemption.Critical = a.isCritical(ctx, p)
		return err
	}
	admit := func(claim ledger.Claim) (err error) {
		p.decision, p.release, err = a.ledger.Admit(ctx, ledgerNode{p.layout, a}, claim)
		return err
	}
	claim := a.claimOf(p)
	err = admit(claim)
	if isShortfall(err) && a.isCritical(ctx, p) {
		p.exemption.Critical = true
		claim = a.claimOf(p)
		err = admit(claim)
	}
	if shortfall, short := errors.AsType[*ledger.Shortfall](err); short && p.cancel != nil && (a.cancelBlockers(ctx, p, shortfall) || p.restarted) {
		err = admitOnceFreed(ctx, err, func() error { return admit(claim) })
	}
	if trial, worthIt := trialOf(p, err); worthIt && admit(trial) == nil {
		log.G(ctx).Info("the image fits only if its estimate is too high; trying it under the watchdog")
		p.need = trial.Need
		return nil
	}
	return err
}

// assess works out the pull's need, and what its pod and the others have asked for.
func (a *Admission) assess(ctx context.Context, p *pull) (err error) {
	ctx, cancel := context.WithTimeout(ctx, estimateTimeout)
	defer cancel()
	layout, err := a.readLayoutOrLast(ctx, p.config)
	if err != nil {
		return err
	}
	if p.budgets, err = layout.Budgets(); err != nil {
		return err
	}
	p.layout = layout
	source, store := layout.source(p.image, p.auth), layout.store
	if p.viaVerifier() {
		source.Root, store = p.root, store.AllNamespaces()
	}
	estimating := ctx
	if deadline, _ := ctx.Deadline(); p.viaVerifier() {
		var cancel context.CancelFunc
		estimating, cancel = context.WithDeadline(ctx, deadline.Add(-verdictTime))
		defer cancel()
	}
	// Once the plan is set, its layers are safe from removal. One before that calls for another look.
	for range 2 {
		removals := a.removal.count()
		plan, err := a.estimator.Plan(estimating, source, store)
		if err != nil {
			a.tracker.setPlan(p, estimate.Plan{})
			return err
		}
		a.recall(layout, plan.Layers)
		if a.tracker.setPlan(p, plan); !a.removal.since(estimating, removals) {
			break
		}
	}
	p.need = layout.need(p.plan.Layers, p.viaVerifier())
	p.exemption.Small = !p.sizeUnknown() && ledger.IsSmall(p.need, p.budgets)
	if len(p.need) > 0 && !p.exemption.Small {
		p.request = a.requests(context.WithoutCancel(ctx), p)
	}
	return nil
}

func (a *Admission) claimOf(p *pull) ledger.Claim {
	claim := p.claim(p.need)
	if p.config.Reserve.RemoveImages && p.cancel != nil {
		claim.Reclaimable = func(ctx context.Context) ledger.Need { return a.reclaimable(ctx, p.layout) }
	}
	return claim
}

func isShortfall(err error) bool {
	_, short := errors.AsType[*ledger.Shortfall](err)
	return short
}

// trialOf returns the least that a refused pull may need. Only a try can tell
// whether that fits, and only the watchdog makes the try safe.
func trialOf(p *pull, verdict error) (ledger.Claim, bool) {
	if !isShortfall(verdict) || p.cancel == nil {
		return ledger.Claim{}, false
	}
	need := p.layout.leastNeed(p.plan.Layers)
	return p.claim(need), !maps.Equal(need, p.need)
}

// ledgerNode is the [ledger.Node] of a real machine.
type ledgerNode struct {
	*storageLayout

	admission *Admission
}

func (n ledgerNode) Unwritten(ctx context.Context, need ledger.Need) (ledger.Need, error) {
	usageByKey, err := n.admission.measure(ctx, n.storageLayout, need, unpackingTimeout)
	return usageByKey.Unwritten(need), err
}
