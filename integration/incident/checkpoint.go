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
	// SaveTime is how long the trainer in [Eviction] needs to save a checkpoint.
	SaveTime = 12 * time.Second
	// PressureShare is a share of free disk space that is below kubelet's eviction thresholds, but far from a full disk.
	PressureShare = 0.08
)

// CheckpointResult is the outcome of [Eviction].
type CheckpointResult struct {
	// Saved is true if the trainer completed its checkpoint.
	Saved bool
	// TimeGiven is how long the trainer was able to save after its first signal.
	TimeGiven time.Duration
	// Pod is the final state of the pod.
	Pod *corev1.Pod
	// Why is the output of "gpuguard why" after the pod was deleted. It is empty if gpuguard has no record of the pod.
	Why string
}

// Eviction reproduces the Checkpoint incident: kubelet evicts a training pod because of disk pressure. The pod has a
// termination grace period of 120 s.
func Eviction(ctx context.Context, n *node.Node, runtime node.Runtime) (result CheckpointResult, err error) {
	trainer := Trainer("train-" + runtime)
	pod := TrainerPod(string(trainer), runtime, node.Container("trainer", trainer.Command(SaveTime)...))
	defer func() {
		err = errors.Join(err, n.Delete(ctx, pod), n.ClearDiskPressure(ctx))
	}()

	if err := n.RemoveImages(ctx); err != nil {
		return result, err
	}
	if err := StartTrainers(ctx, n, pod, trainer); err != nil {
		return result, err
	}
	if err := n.LeaveFree(PressureShare); err != nil {
		return result, err
	}
	if err := n.WaitEnded(ctx, pod); err != nil {
		return result, err
	}
	result.Saved = trainer.Saved()
	result.TimeGiven = trainer.TimeGiven()
	result.Pod = pod

	if runtime != node.Stock {
		if _, err := WaitReport(ctx, pod.Name, journal.KindExit, journal.KindCause); err != nil {
			return result, err
		}
	}
	if err := n.Delete(ctx, pod); err != nil {
		return result, err
	}
	// Ignore the error: "gpuguard why" fails if it has no record of the pod, which is expected on the stock runtime.
	result.Why, _ = node.Run(ctx, "gpuguard", "why", "default/"+pod.Name)
	return result, nil
}
