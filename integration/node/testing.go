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

// Suite runs the tests of a package on one node.
type Suite struct {
	node *Node
	// missing is the missing prerequisite for which the tests are skipped, or nil.
	missing error
}

// Run starts a node, runs the tests in it, and exits. Call it from TestMain.
// If a prerequisite is missing, the tests that need the node are skipped. In CI, the run fails instead.
func (s *Suite) Run(m *testing.M, opts Options) {
	status, err := Main(opts, func(_ context.Context, n *Node) int {
		s.node = n
		return m.Run()
	})
	if errors.Is(err, ErrMissing) && !inCI() {
		s.missing = err
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "test node:", err)
	}
	os.Exit(status)
}

// Node returns the node. If a prerequisite is missing, it skips the test and says which.
func (s *Suite) Node(tb testing.TB) *Node {
	tb.Helper()
	if s.missing != nil {
		tb.Skip(s.missing)
	}
	return s.node
}

func inCI() bool { return os.Getenv("CI") != "" }

// Corpus returns the path, ending in a slash, of a directory of real-world files in the tool cache.
func Corpus(tb testing.TB, name string) string {
	tb.Helper()
	return requireTool(tb, "corpus", name) + "/"
}

// TorchDir returns the path of the conda environment with PyTorch in the tool cache.
func TorchDir(tb testing.TB) string {
	tb.Helper()
	return requireTool(tb, "conda", "torch")
}

// Tool returns the first path in the tool cache that matches a glob pattern.
// If nothing matches, it skips the test, or fails it in CI.
func Tool(t *testing.T, pattern string) string {
	t.Helper()
	if found, _ := filepath.Glob(filepath.Join(cacheDir(), pattern)); len(found) > 0 {
		return found[0]
	}
	return requireTool(t, "", pattern)
}

// requireTool returns the path of a file or directory in the tool cache that only some tests need.
// If the path does not exist, it skips the test, or fails it in CI.
func requireTool(tb testing.TB, dir, name string) string {
	tb.Helper()
	path := filepath.Join(cacheDir(), dir, name)
	_, err := os.Stat(path)
	if err != nil && !inCI() {
		tb.Skipf("%v: %s; run make tools", ErrMissing, path)
	}
	require.NoError(tb, err)
	return path
}

// undo runs step when the test ends, and fails the test if step fails.
// The test's context is already canceled by then, so step gets a context without that cancellation.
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

// ClearDiskPressureLater calls [Node.ClearDiskPressure] when the test ends.
func (n *Node) ClearDiskPressureLater(t *testing.T) {
	t.Helper()
	undo(t, n.ClearDiskPressure)
}

// ReconfigureKubelet restarts kubelet with additional lines in its config file, and restores it when the test ends.
func (n *Node) ReconfigureKubelet(t *testing.T, configLines ...string) {
	t.Helper()
	undo(t, func(ctx context.Context) error { return n.StartKubelet(ctx, Guarded) })
	require.NoError(t, n.StartKubelet(t.Context(), Guarded, configLines...))
}

// ReconfigureCRIImages restarts containerd with an additional setting for its CRI images plugin, and restores the config
// when the test ends.
func (n *Node) ReconfigureCRIImages(t *testing.T, setting string) {
	t.Helper()
	const table = `[plugins."io.containerd.cri.v1.images"]`
	original, err := os.ReadFile(ContainerdConfigFile)
	require.NoError(t, err)
	restartWith := func(ctx context.Context, config string) error {
		if err := WriteFile(ContainerdConfigFile, config); err != nil {
			return err
		}
		return n.Containerd.Restart(ctx)
	}
	undo(t, func(ctx context.Context) error { return restartWith(ctx, string(original)) })
	require.NoError(t, restartWith(t.Context(), strings.Replace(string(original), table, table+"\n"+setting, 1)))
}

// RequirePodRefused creates a pod whose sandbox is expected to fail. It waits for an Event that contains text, and returns the
// output of "kubectl describe".
func (n *Node) RequirePodRefused(t *testing.T, pod *corev1.Pod, text string) string {
	t.Helper()
	n.DeleteLater(t, pod)
	require.NoError(t, n.Create(t.Context(), pod))
	_, err := n.WaitEvent(t.Context(), pod, text)
	require.NoError(t, err)
	return Must(t, Run, "kubectl", "describe", "pod", pod.Name)
}

// KillForTest kills the daemon with SIGKILL, and starts it again when the test ends.
func (d *Daemon) KillForTest(t *testing.T) {
	t.Helper()
	d.Stop(syscall.SIGKILL)
	undo(t, d.Start)
}

// FreezeForTest suspends the daemon with SIGSTOP, until thaw is called or the test ends.
func (d *Daemon) FreezeForTest(tb testing.TB) (thaw func()) {
	tb.Helper()
	require.NoError(tb, Freeze(tb.Context(), d.PID()))
	thaw = func() { require.NoError(tb, d.Signal(syscall.SIGCONT)) }
	tb.Cleanup(thaw)
	return thaw
}

// Configure writes gpuguard's config file. When the test ends, it removes the file and gpuguard's last good copy of it.
func Configure(tb testing.TB, config string) {
	tb.Helper()
	require.NoError(tb, WriteFile(paths.Config, config))
	undo(tb, func(context.Context) error { return removeAll(paths.Config, paths.LastGoodConfig) })
}

// FollowLog opens the log of a running container, and returns a function that reads the whole log.
// The function still works after kubelet has removed the file.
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

// Must runs a command and returns its output. It fails the test if the command fails.
func Must(t *testing.T, run Exec, command ...string) string {
	t.Helper()
	output, err := run(t.Context(), command...)
	require.NoError(t, err)
	return output
}

// TaskSockets is a glob pattern for the sockets on which shims serve containerd's task API.
const TaskSockets = "/run/containerd/s/*"

// RequireNoLeftovers waits until nothing is left of any container: no shim process, bundle, runc state, socket or
// container cgroup. It skips the glob patterns in allowed, such as [TaskSockets].
func (*Node) RequireNoLeftovers(t *testing.T, allowed ...string) {
	t.Helper()
	patterns := []string{
		"/run/containerd/io.containerd.runtime.v2.task/*/*",
		"/run/containerd/runc/*/*",
		TaskSockets,
		paths.ShimSockets + "/*",
		"/sys/fs/cgroup/devices/kubepods/*/pod*/*/tasks",
		"/sys/fs/cgroup/kubepods/*/pod*/*/cgroup.procs",
	}
	require.NoError(t, Eventually(t.Context(), Timeout(), "the node to be clean", func() error {
		if shims := Processes(ShimPath()); len(shims) > 0 {
			return fmt.Errorf("shims %v still run", shims)
		}
		for _, pattern := range patterns {
			if slices.Contains(allowed, pattern) {
				continue
			}
			if left, _ := filepath.Glob(pattern); len(left) > 0 {
				return fmt.Errorf("%q are left", left)
			}
		}
		return nil
	}))
}
