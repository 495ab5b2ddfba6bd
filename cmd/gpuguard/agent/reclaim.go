package agent

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

const (
	// pressureReportDelay is how long kubelet can take to notice a crossed threshold and to update the Node.
	pressureReportDelay = 30 * time.Second
	// pressureQueryInterval is the minimum time between two reads of the Node's conditions.
	pressureQueryInterval = 10 * time.Second
	pressureQueryTimeout  = time.Second
)

// pressureQuery returns the conditions of the Node that are true.
type pressureQuery func(context.Context) ([]corev1.NodeConditionType, error)

// reclaimTracker finds the signals for which kubelet is reclaiming. Once a threshold is crossed,
// kubelet keeps evicting pods until the signal is above the threshold plus evictionMinimumReclaim.
type reclaimTracker struct {
	// lastBelow is the last time at which each signal was below its threshold.
	// A signal is removed when kubelet has finished reclaiming for it.
	lastBelow map[eviction.Signal]time.Time
	// conditions is the result of the last query, and conditionsKnown is false if that query failed.
	conditions      []corev1.NodeConditionType
	conditionsKnown bool
	lastQuery       time.Time
}

// signals measures the node, and returns the signals for which kubelet is reclaiming.
func (t *reclaimTracker) signals(ctx context.Context, nodeConfig eviction.NodeConfig, query pressureQuery) []eviction.Signal {
	if !nodeConfig.HasMinimumReclaim() {
		return nil
	}
	observations := slices.DeleteFunc(eviction.Observe(nodeConfig), func(o eviction.Observation) bool { return !o.BelowReclaimTarget() })
	if len(observations) > 0 && time.Since(t.lastQuery) >= pressureQueryInterval {
		conditions, err := query(ctx)
		t.conditions, t.conditionsKnown, t.lastQuery = conditions, err == nil, time.Now()
	}
	return t.update(observations, time.Now())
}

// update takes the observations that are below their reclaim target, and returns the signals for which kubelet is reclaiming.
func (t *reclaimTracker) update(observations []eviction.Observation, now time.Time) (signals []eviction.Signal) {
	lastBelow := map[eviction.Signal]time.Time{}
	for _, o := range observations {
		signal := o.Threshold.Signal
		below, wasReclaiming := t.lastBelow[signal]
		if o.BelowThreshold() {
			below = now
		}
		condition := corev1.NodeDiskPressure
		if o.Resource == eviction.ResourceMemory {
			condition = corev1.NodeMemoryPressure
		}
		reclaiming := wasReclaiming
		if t.conditionsKnown {
			reclaiming = slices.Contains(t.conditions, condition)
		}
		if reclaiming || now.Sub(below) < pressureReportDelay {
			lastBelow[signal] = below
			signals = append(signals, signal)
		}
	}
	t.lastBelow = lastBelow
	return signals
}

// nodePressure is the [pressureQuery] that asks the API server.
func (a *agent) nodePressure(ctx context.Context) ([]corev1.NodeConditionType, error) {
	client, err := a.kubeClient()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, pressureQueryTimeout)
	defer cancel()
	return client.NodeConditions(ctx)
}
