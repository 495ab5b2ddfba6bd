package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// Suite gives a package's tests their node.
type Suite struct {
	node    *Node
	missing error
}

// Run is the body of a TestMain. In CI a missing prerequisite fails.
func (s *Suite) Run(m *testing.M, opts Options) {
	status, err := Main(opts, func(_ context.Context, n *Node) int {
		s.node = n
		return m.Run()
	})
	if errors.Is(err, ErrMissing) && os.Getenv("CI") == "" {
		s.missing = err
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "test node:", err)
	}
	os.Exit(status)
}

// Node returns the node, or skips the test and says what is missing.
func (s *Suite) Node(tb testing.TB) *Node {
	tb.Helper()
	if s.missing != nil {
		tb.Skip(s.missing)
	}
	return s.node
}

// Corpus returns a directory of real files, from the tool cache.
func Corpus(tb testing.TB, name string) string {
	tb.Helper()
	return requireTool(tb, "corpus", name) + "/"
}

// TorchDir returns the environment with PyTorch, from the tool cache.
func TorchDir(tb testing.TB) string {
	tb.Helper()
	return requireTool(tb, "conda", "torch")
}

// Recipes returns the checkout's directory of recipes.
func Recipes() string { return filepath.Join(sourceDir(), "recipes") }

// requireTool returns a program from the tool cache that only some tests need.
func requireTool(tb testing.TB, dir, name string) string {
	tb.Helper()
	path := filepath.Join(cacheDir(), dir, name)
	if _, err := os.Stat(path); err != nil && os.Getenv("CI") == "" {
		tb.Skipf("%v: %s; run make tools", ErrMissing, path)
	}
	_, err := os.Stat(path)
	require.NoError(tb, err)
	return path
}

// undo runs when the test has ended, and its context with it.
func undo(tb testing.TB, step func(context.Context) error) {
	tb.Helper()
	tb.Cleanup(func() { require.NoError(tb, step(context.WithoutCancel(tb.Context()))) })
}

// DeleteLater deletes the pods when the test ends.
func (n *Node) DeleteLater(t *testing.T, pods ...*corev1.Pod) {
	t.Helper()
	undo(t, func(ctx context.Context) error { return n.Delete(ctx, pods...) })
}

// RunPods runs the pods until the test ends.
func (n *Node) RunPods(t *testing.T, pods ...*corev1.Pod) {
	t.Helper()
	n.DeleteLater(t, pods...)
	require.NoError(t, n.Start(t.Context(), pods...))
}

// ClearDiskPressureLater empties the disk when the test ends.
func (n *Node) ClearDiskPressureLater(t *testing.T) {
	t.Helper()
	undo(t, n.ClearDiskPressure)
}

// ReconfigureKubelet runs kubelet with further settings for the length of the test.
func (n *Node) ReconfigureKubelet(t *testing.T, settings ...string) {
	t.Helper()
	undo(t, func(ctx context.Context) error { return n.StartKubelet(ctx, Guarded) })
	require.NoError(t, n.StartKubelet(t.Context(), Guarded, settings...))
}

// ReconfigureImages runs containerd with a further setting of CRI's images for the length of the test.
func (n *Node) ReconfigureImages(t *testing.T, setting string) {
	t.Helper()
	const path, table = ContainerdConfigFile, `[plugins."io.containerd.cri.v1.images"]`
	usual, err := os.ReadFile(path)
	require.NoError(t, err)
	restart := func(ctx context.Context, settings string) error {
		return errors.Join(WriteFile(path, settings), n.Containerd.Restart(ctx))
	}
	undo(t, func(ctx context.Context) error { return restart(ctx, string(usual)) })
	require.NoError(t, restart(t.Context(), strings.Replace(string(usual), table, table+"\n"+setting, 1)))
}

// RefusePod creates a pod whose sandbox is to fail, and returns "kubectl
// describe" once an Event has the given text.
func (n *Node) RefusePod(t *testing.T, pod *corev1.Pod, text string) string {
	t.Helper()
	n.DeleteLater(t, pod)
	require.NoError(t, n.Create(t.Context(), pod))
	_, err := n.WaitEvent(t.Context(), pod, text)
	require.NoError(t, err)
	return Must(t, Run, "kubectl", "describe", "pod", pod.Name)
}

// KillFor crashes the daemon, and starts it again when the test ends.
func (d *Daemon) KillFor(t *testing.T) {
	t.Helper()
	d.Stop(syscall.SIGKILL)
	undo(t, d.Start)
}

// FreezeFor keeps the daemon from answering until the result is called, or the test ends.
func (d *Daemon) FreezeFor(tb testing.TB) (thaw func()) {
	tb.Helper()
	require.NoError(tb, d.Signal(syscall.SIGSTOP))
	thaw = func() { require.NoError(tb, d.Signal(syscall.SIGCONT)) }
	tb.Cleanup(thaw)
	return thaw
}

// Configure writes gpuguard's settings file for the length of the test.
func Configure(tb testing.TB, settings string) {
	tb.Helper()
	require.NoError(tb, WriteFile(paths.Config, settings))
	undo(tb, func(context.Context) error {
		return errors.Join(os.RemoveAll(paths.Config), os.RemoveAll(paths.LastGoodConfig))
	})
}

// FollowLog returns a function that reads a running container's log, also once kubelet has removed it.
func FollowLog(t *testing.T, pod *corev1.Pod, container string) func() string {
	t.Helper()
	file, err := os.Open(fmt.Sprintf("/var/log/pods/%s_%s_%s/%s/0.log", pod.Namespace, pod.Name, pod.UID, container))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return func() string {
		text, err := io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
		require.NoError(t, err)
		return string(text)
	}
}

// Must returns the output of a command that has to succeed.
func Must(t *testing.T, in Exec, command ...string) string {
	t.Helper()
	output, err := in(t.Context(), command...)
	require.NoError(t, err)
	return output
}

// TaskSockets matches those on which shims serve containerd.
const TaskSockets = "/run/containerd/s/*"

// RequireNoLeftovers waits until the node has no trace of a container: no shim,
// bundle, runc state, container cgroup or socket, but for the patterns allowed.
func (*Node) RequireNoLeftovers(t *testing.T, allowed ...string) {
	t.Helper()
	require.NoError(t, Eventually(t.Context(), Timeout(), "the node to be clean", func() error {
		if shims := Processes(ShimPath()); len(shims) > 0 {
			return fmt.Errorf("shims %v still run", shims)
		}
		for _, pattern := range []string{
			"/run/containerd/io.containerd.runtime.v2.task/*/*",
			"/run/containerd/runc/*/*",
			TaskSockets,
			paths.ShimSockets + "/*",
			"/sys/fs/cgroup/devices/kubepods/*/pod*/*/tasks",
			"/sys/fs/cgroup/kubepods/*/pod*/*/cgroup.procs",
		} {
			if left, _ := filepath.Glob(pattern); len(left) > 0 && !slices.Contains(allowed, pattern) {
				return fmt.Errorf("%q are left", left)
			}
		}
		return nil
	}))
}
