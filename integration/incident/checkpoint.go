package incident

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	// SaveTime is how long the job needs.
	SaveTime = 12 * time.Second
	// PressureShare is below kubelet's thresholds, and well short of a full disk.
	PressureShare = 0.08
)

// CheckpointResult is the outcome of [Eviction].
type CheckpointResult struct {
	Saved     bool
	TimeGiven time.Duration
	// Pod is the pod as it ended.
	Pod *corev1.Pod
	// Why is the output of "gpuguard why" once the pod is gone, or empty if it has none.
	Why string
}

// Eviction is the third incident: a job with 120 s of grace is evicted for disk pressure.
func Eviction(ctx context.Context, n *node.Node, runtime node.Runtime) (result CheckpointResult, err error) {
	job := Trainer("train-" + runtime)
	pod := TrainerPod(string(job), runtime, node.Container("trainer", job.Command(SaveTime)...))
	defer func() { err = errors.Join(err, n.Delete(ctx, pod), n.ClearDiskPressure(ctx)) }()
	if err := errors.Join(n.RemoveImages(ctx), StartTrainers(ctx, n, pod, job)); err != nil {
		return result, err
	}
	if err := n.LeaveFree(PressureShare); err != nil {
		return result, err
	}
	if err := n.WaitEnded(ctx, pod); err != nil {
		return result, err
	}
	result.Saved, result.TimeGiven, result.Pod = job.Saved(), job.TimeGiven(), pod
	if runtime != node.Stock {
		if _, err := WaitReport(ctx, pod.Name, journal.KindExit, journal.KindCause); err != nil {
			return result, err
		}
	}
	if err := n.Delete(ctx, pod); err != nil {
		return result, err
	}
	// It fails for a pod that it knows nothing of.
	result.Why, _ = node.Run(ctx, "gpuguard", "why", "default/"+pod.Name)
	return result, nil
}
