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

// TraceDir stands for a network volume: it is off the node's disk, and outlives the pods.
const TraceDir = "/run/traces"

// The names in a trace of SIGUSR1 and SIGTERM.
const (
	USR1 = "user defined signal 1"
	TERM = "terminated"
)

// Trainer is a container that saves when it gets SIGUSR1 or SIGTERM, and keeps a trace.
type Trainer string

// Command returns the job's command line. See "workload train" for the flags.
func (j Trainer) Command(save time.Duration, flags ...string) []string {
	return append([]string{"workload", "train", "-trace", j.Path(), "-save", save.String()}, flags...)
}

// Path returns that of the job's trace.
func (j Trainer) Path() string { return filepath.Join(TraceDir, string(j)) }

// TrainerPod returns a pod of jobs that has opted in to SIGUSR1 and asks for 120 s of grace.
func TrainerPod(name string, runtime node.Runtime, containers ...corev1.Container) *corev1.Pod {
	return optIn(node.Pod(name, runtime, containers...))
}

func optIn(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(120))
	pod.Annotations["gpuguard.io/checkpoint-signal"] = "SIGUSR1"
	node.Mount(pod, TraceDir, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: TraceDir}})
	return pod
}

// MakeTraceDir lets a job of any user keep its trace.
func MakeTraceDir() error {
	return errors.Join(os.MkdirAll(TraceDir, 0o777), os.Chmod(TraceDir, 0o777))
}

// StartTrainers starts a pod and waits until its jobs have their handlers.
func StartTrainers(ctx context.Context, n *node.Node, pod *corev1.Pod, jobs ...Trainer) error {
	if err := errors.Join(MakeTraceDir(), n.Start(ctx, pod)); err != nil {
		return err
	}
	for _, job := range jobs {
		if err := job.Wait(ctx, "ready"); err != nil {
			return err
		}
	}
	return nil
}

// RunTrainers is [StartTrainers] until the test ends.
func RunTrainers(t *testing.T, n *node.Node, pod *corev1.Pod, jobs ...Trainer) {
	t.Helper()
	n.DeleteLater(t, pod)
	require.NoError(t, StartTrainers(t.Context(), n, pod, jobs...))
}

// Mark is a line of a trace.
type Mark struct {
	Time   time.Time
	Detail string
}

// Marks returns the lines that start with a word: ready, signal, notice, saving or saved.
func (j Trainer) Marks(word string) (marks []Mark) {
	trace, _ := os.ReadFile(j.Path())
	for line := range strings.Lines(string(trace)) {
		if fields := append(strings.SplitN(strings.TrimSpace(line), " ", 3), "", ""); fields[1] == word {
			nanoseconds, _ := strconv.ParseInt(fields[0], 10, 64)
			marks = append(marks, Mark{time.Unix(0, nanoseconds), fields[2]})
		}
	}
	return marks
}

// Wait waits for a line with the word.
func (j Trainer) Wait(ctx context.Context, word string) error {
	return node.Eventually(ctx, node.Timeout(), "job "+string(j)+" to be "+word, func() error {
		if len(j.Marks(word)) == 0 {
			return errors.New("its trace does not say so")
		}
		return nil
	})
}

// Signals returns the names of the signals that the job got, in order.
func (j Trainer) Signals() (names []string) {
	for _, mark := range j.Marks("signal") {
		names = append(names, mark.Detail)
	}
	return names
}

// Saved reports whether a save was completed.
func (j Trainer) Saved() bool { return len(j.Marks("saved")) > 0 }

// TimeGiven returns how long the job ran, saving, after its first signal.
func (j Trainer) TimeGiven() time.Duration {
	signals, after := j.Marks("signal"), append(j.Marks("saving"), j.Marks("saved")...)
	if len(signals) == 0 || len(after) == 0 {
		return 0
	}
	return after[len(after)-1].Time.Sub(signals[0].Time)
}
