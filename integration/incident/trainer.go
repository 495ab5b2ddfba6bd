package incident

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/node"
)

// TraceDir is the directory of the trainers' traces. It simulates a network volume: it is not on the node's disk, and
// its files remain after the pods are deleted.
const TraceDir = "/run/traces"

// The names under which SIGUSR1 and SIGTERM appear in a trace.
const (
	USR1 = "user defined signal 1"
	TERM = "terminated"
)

// Trainer is the name of a simulated training process, which saves a checkpoint when it receives SIGUSR1 or SIGTERM.
// The process records what it does in a trace file of that name in [TraceDir].
type Trainer string

// Command returns the command line of a trainer that needs saveTime to save. See "workload train" for the flags.
func (tr Trainer) Command(saveTime time.Duration, flags ...string) []string {
	return append([]string{"workload", "train", "-trace", tr.Path(), "-save", saveTime.String()}, flags...)
}

// Path returns the path of the trainer's trace file.
func (tr Trainer) Path() string { return filepath.Join(TraceDir, string(tr)) }

// TrainerPod returns a pod for trainer containers. The pod has SIGUSR1 as its checkpoint signal, a termination grace
// period of 120 s, and [TraceDir] mounted.
func TrainerPod(name string, runtime node.Runtime, containers ...corev1.Container) *corev1.Pod {
	return enableCheckpoint(node.Pod(name, runtime, containers...))
}

func enableCheckpoint(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(120))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "SIGUSR1"
	node.Mount(pod, TraceDir, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: TraceDir}})
	return pod
}

// MakeTraceDir creates [TraceDir] and makes it writable for every user, because a trainer may run as any user.
func MakeTraceDir() error {
	if err := os.MkdirAll(TraceDir, 0o777); err != nil {
		return err
	}
	// MkdirAll applies the umask to the mode.
	return os.Chmod(TraceDir, 0o777)
}

// StartTrainers starts a pod and waits until the given trainers have installed their signal handlers.
func StartTrainers(ctx context.Context, n *node.Node, pod *corev1.Pod, trainers ...Trainer) error {
	if err := MakeTraceDir(); err != nil {
		return err
	}
	if err := n.Start(ctx, pod); err != nil {
		return err
	}
	for _, trainer := range trainers {
		if err := trainer.Wait(ctx, "ready"); err != nil {
			return err
		}
	}
	return nil
}

// RunTrainers calls [StartTrainers], and deletes the pod when the test ends.
func RunTrainers(t *testing.T, n *node.Node, pod *corev1.Pod, trainers ...Trainer) {
	t.Helper()
	n.DeleteLater(t, pod)
	require.NoError(t, StartTrainers(t.Context(), n, pod, trainers...))
}

// TraceLine is one line of a trace. A line has the format "<Unix nanoseconds> <event> [detail]".
type TraceLine struct {
	Time   time.Time
	Detail string
}

// TraceLines returns the lines of the trace for one event: "ready", "signal", "notice", "saving" or "saved".
func (tr Trainer) TraceLines(event string) (marks []TraceLine) {
	trace, _ := os.ReadFile(tr.Path())
	for line := range strings.Lines(string(trace)) {
		timestamp, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
		lineEvent, detail, _ := strings.Cut(rest, " ")
		if lineEvent != event {
			continue
		}
		nanoseconds, _ := strconv.ParseInt(timestamp, 10, 64)
		marks = append(marks, TraceLine{Time: time.Unix(0, nanoseconds), Detail: detail})
	}
	return marks
}

// Wait waits until the trace has a line for the event.
func (tr Trainer) Wait(ctx context.Context, event string) error {
	return node.Eventually(ctx, node.Timeout(), "trainer "+string(tr)+" to record "+event, func() error {
		if len(tr.TraceLines(event)) == 0 {
			return errors.New("the trace has no such event")
		}
		return nil
	})
}

// Signals returns the names of the signals that the trainer received, in order.
func (tr Trainer) Signals() (names []string) {
	for _, mark := range tr.TraceLines("signal") {
		names = append(names, mark.Detail)
	}
	return names
}

// Saved reports whether the trainer has completed a checkpoint.
func (tr Trainer) Saved() bool { return len(tr.TraceLines("saved")) > 0 }

// TimeGiven returns how long the trainer was able to save: the time from its first signal until it completed the
// checkpoint or, if it did not complete one, until its last "saving" line.
func (tr Trainer) TimeGiven() time.Duration {
	signals := tr.TraceLines("signal")
	progress := append(tr.TraceLines("saving"), tr.TraceLines("saved")...)
	if len(signals) == 0 || len(progress) == 0 {
		return 0
	}
	return progress[len(progress)-1].Time.Sub(signals[0].Time)
}
