// Package installtest has the helpers that the installer's tests use on both kinds of test node: the node in
// namespaces and the virtual machine.
package installtest

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/doctor"
	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// Program is the gpuguard binary that the package installs. Tests use the full path because the binary built from
// the checkout comes first on PATH.
const Program = "/usr/bin/gpuguard"

// Gpuguard runs [Program].
func Gpuguard(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{Program}, args...)...)
}

// Dpkg runs dpkg.
func Dpkg(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{"dpkg"}, args...)...)
}

// Deb returns the path of the deb package of a version.
func Deb(version string) string {
	return filepath.Join(node.Dist(version), "gpuguard_"+version+"_"+runtime.GOARCH+".deb")
}

// Snapshot maps the path of each file and directory under the roots to its mode and content. A root that does not
// exist is ignored.
func Snapshot(t *testing.T, roots ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, root := range roots {
		require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			if err != nil {
				return err
			}
			// containerd's certs.d contains the port of the test registry, which changes between runs.
			if entry.Name() == "certs.d" {
				return fs.SkipDir
			}

			info, err := entry.Info()
			if err != nil {
				return err
			}
			// Reading a directory fails, so only its mode is recorded.
			content, _ := os.ReadFile(path)
			files[path] = info.Mode().String() + "\n" + string(content)
			return nil
		}))
	}
	return files
}

// SnapshotConfig returns a [Snapshot] of all files that an installation can change.
func SnapshotConfig(t *testing.T) map[string]string {
	t.Helper()
	return Snapshot(t,
		"/etc/containerd", node.BareKubeletConfig, "/etc/kubernetes", "/etc/systemd", "/etc/gpuguard", paths.InstallRecord)
}

// MainPID returns the PID of the main process of a systemd service, or "0" if the service is not running.
func MainPID(t *testing.T, unit string) string {
	t.Helper()
	return strings.TrimSpace(node.Must(t, node.Run, "systemctl", "show", "--value", "--property=MainPID", unit))
}

// Doctor runs "gpuguard doctor" and returns its findings by check name. It also asserts that the command fails if and
// only if a check has failed, and that failures and warnings, but no other findings, come with a fix.
func Doctor(t *testing.T, program string) map[string]doctor.Finding {
	t.Helper()
	output, err := node.Run(t.Context(), program, "doctor", "--output", "json")
	var findings []doctor.Finding
	require.NoError(t, json.Unmarshal([]byte(output), &findings), "%v", err)
	anyFailed := slices.ContainsFunc(findings, func(finding doctor.Finding) bool { return finding.Status == doctor.Fail })
	assert.Equal(t, anyFailed, err != nil, "the exit status must match the findings: %v", err)

	byCheck := map[string]doctor.Finding{}
	for _, finding := range findings {
		byCheck[finding.Check] = finding
		needsFix := finding.Status == doctor.Fail || finding.Status == doctor.Warn
		assert.Equal(t, needsFix, finding.Fix != "", "%+v", finding)
	}
	return byCheck
}

// RequireHealthy waits until "gpuguard doctor" succeeds. It retries because the agent may have only just started.
func RequireHealthy(t *testing.T, program string) {
	t.Helper()
	var report string
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "gpuguard doctor to succeed", func() error {
		var err error
		report, err = node.Run(t.Context(), program, "doctor")
		if err != nil {
			return errors.Join(err, errors.New(report))
		}
		return nil
	}))
	t.Log("\n" + report)
}

// Workload is a running pod with a privileged container that has one GPU and simulates training.
type Workload struct {
	node.Running

	trainer incident.Trainer
}

// StartWorkload starts a [Workload] and waits until it is ready. The pod runs until it is deleted or the test ends.
func StartWorkload(t *testing.T, n *node.Node, name string) Workload {
	t.Helper()
	trainer := incident.Trainer(name)
	require.NoError(t, incident.MakeTraceDir())
	container := node.WithGPUs(node.Privileged(node.Container("main", trainer.Command(time.Second)...)), 1)
	running := n.RunPod(t, incident.TrainerPod(name, node.Guarded, container))
	require.NoError(t, trainer.Wait(t.Context(), "ready"))
	return Workload{Running: running, trainer: trainer}
}

// AssertFenced checks that the workload can open its own GPU and no other GPU.
func (w Workload) AssertFenced(t *testing.T) {
	t.Helper()
	in := w.In["main"]
	fencetest.AssertExactly(t, in, fencetest.FencedNodes(), fencetest.Nodes(fencetest.Allocated(t, in)...))
}

// AssertSavesOnDeletion deletes the pod, and checks that the workload gets SIGUSR1 once and saves a checkpoint.
func (w Workload) AssertSavesOnDeletion(t *testing.T) {
	t.Helper()
	require.Empty(t, w.trainer.Signals(), "the workload must not get a signal before its pod is deleted")
	w.Delete()
	assert.Equal(t, []string{incident.USR1}, w.trainer.Signals())
	assert.True(t, w.trainer.Saved())
}

// AssertOversizedPullIsRefused creates a pod whose image is too large for the disk. It waits until "gpuguard why"
// reports that the pull was refused, and then deletes the pod. The pod and the image get the given name.
func AssertOversizedPullIsRefused(t *testing.T, n *node.Node, program, name string) {
	t.Helper()
	const (
		actualSize   = 1 << 20 // 1 MiB
		declaredSize = 1 << 42 // 4 TiB
	)
	layer, err := incident.PushRandomImage(n, name, actualSize)
	require.NoError(t, err)
	require.NoError(t, n.PushImage(name, layer.WithDeclaredSize(declaredSize)))

	container := node.Container("main")
	container.Image = node.Image(name)
	deletePod := n.Submit(t, node.Pod(name, node.Guarded, container))

	reportsRefusal := func(line string) bool {
		return strings.Contains(line, "default/"+name) && strings.Contains(line, "did not fit")
	}
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "gpuguard why to report the refused pull", func() error {
		output, err := node.Run(t.Context(), program, "why")
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(strings.Split(output, "\n"), reportsRefusal) {
			return errors.New(output)
		}
		return nil
	}))
	deletePod()
}
