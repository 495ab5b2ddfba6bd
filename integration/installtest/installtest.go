// Package installtest has what the installer's tests share between the node in namespaces and the virtual machine.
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

// Program is the package's, and not the checkout's, which is first on PATH.
const Program = "/usr/bin/gpuguard"

// Gpuguard runs [Program].
func Gpuguard(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{Program}, args...)...)
}

// Dpkg runs dpkg.
func Dpkg(ctx context.Context, args ...string) (string, error) {
	return node.Run(ctx, append([]string{"dpkg"}, args...)...)
}

// Deb returns the package of a version.
func Deb(version string) string {
	return filepath.Join(node.Dist(version), "gpuguard_"+version+"_"+runtime.GOARCH+".deb")
}

// Snapshot returns the files and directories below some paths, with their modes and contents.
func Snapshot(t *testing.T, roots ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, root := range roots {
		require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil {
				if errors.Is(err, fs.ErrNotExist) {
					return nil
				}
				return err
			}
			// It has the registry's port.
			if entry.Name() == "certs.d" {
				return fs.SkipDir
			}
			info, err := entry.Info()
			content, _ := os.ReadFile(path)
			if err == nil {
				files[path] = info.Mode().String() + "\n" + string(content)
			}
			return err
		}))
	}
	return files
}

// Configuration is the [Snapshot] of all that an installation touches.
func Configuration(t *testing.T) map[string]string {
	t.Helper()
	return Snapshot(t, "/etc/containerd", node.BareKubeletConfig, "/etc/kubernetes", "/etc/systemd", "/etc/gpuguard", paths.InstallRecord)
}

// MainPID returns that of a service.
func MainPID(t *testing.T, unit string) string {
	t.Helper()
	return strings.TrimSpace(node.Must(t, node.Run, "systemctl", "show", "--value", "--property=MainPID", unit))
}

// Doctor returns the findings by their checks, and makes sure of the exit status and of the advice.
func Doctor(t *testing.T, program string) map[string]doctor.Finding {
	t.Helper()
	output, err := node.Run(t.Context(), program, "doctor", "--output", "json")
	var findings []doctor.Finding
	require.NoError(t, json.Unmarshal([]byte(output), &findings), "%v", err)
	assert.Equal(t, slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.Fail }), err != nil, "the exit status: %v", err)
	byCheck := map[string]doctor.Finding{}
	for _, finding := range findings {
		byCheck[finding.Check] = finding
		assert.Equal(t, finding.Status == doctor.Fail || finding.Status == doctor.Warn, finding.Fix != "", "%+v", finding)
	}
	return byCheck
}

// RequireHealthy waits for an agent that has just started, until the doctor finds no fault.
func RequireHealthy(t *testing.T, program string) {
	t.Helper()
	var report string
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the doctor's approval", func() (err error) {
		if report, err = node.Run(t.Context(), program, "doctor"); err != nil {
			return errors.Join(err, errors.New(report))
		}
		return nil
	}))
	t.Log("\n" + report)
}

// Workload is a privileged job with one GPU.
type Workload struct {
	node.Running

	job incident.Trainer
}

// Start runs one until it is deleted or the test ends.
func Start(t *testing.T, n *node.Node, name string) Workload {
	t.Helper()
	job := incident.Trainer(name)
	require.NoError(t, incident.MakeTraceDir())
	pod := incident.TrainerPod(name, node.Guarded, node.WithGPUs(node.Privileged(node.Container("main", job.Command(time.Second)...)), 1))
	w := Workload{n.RunPod(t, pod), job}
	require.NoError(t, job.Wait(t.Context(), "ready"))
	return w
}

// AssertFenced checks that the job opens its own GPU alone.
func (w Workload) AssertFenced(t *testing.T) {
	t.Helper()
	in := w.In["main"]
	fencetest.AssertExactly(t, in, fencetest.Guarded(), fencetest.Nodes(fencetest.Allocated(t, in)...))
}

// AssertSavesOnDeletion deletes the pod.
func (w Workload) AssertSavesOnDeletion(t *testing.T) {
	t.Helper()
	require.Empty(t, w.job.Signals(), "nothing has disturbed it")
	w.Delete()
	assert.Equal(t, []string{incident.USR1}, w.job.Signals())
	assert.True(t, w.job.Saved())
}

// AssertKubeletsPullIsRefused starts a pod with an image that no disk has room for.
func AssertKubeletsPullIsRefused(t *testing.T, n *node.Node, program, name string) {
	t.Helper()
	layer, err := incident.PushRandomImage(n, name, 1<<20)
	require.NoError(t, errors.Join(err, n.PushImage(name, layer.Stating(1<<42))))
	container := node.Container("main")
	container.Image = node.Image(name)
	pod := node.Pod(name, node.Guarded, container)
	remove := n.Submit(t, pod)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the refusal", func() error {
		why, err := node.Run(t.Context(), program, "why")
		if err == nil && !slices.ContainsFunc(strings.Split(why, "\n"), func(line string) bool {
			return strings.Contains(line, "default/"+name) && strings.Contains(line, "did not fit")
		}) {
			return errors.New(why)
		}
		return err
	}))
	remove()
}
