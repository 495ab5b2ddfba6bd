//go:build slow

package kubernetes

import (
	"context"
	"errors"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// registryDelay slows down every request to the registry, so that a pull lasts long enough for a fault to hit it.
const registryDelay = 150 * time.Millisecond

// fault is one way to break the node.
type fault struct {
	name string
	// inject breaks something. If the fault has a duration, inject calls wait and then repairs only what
	// would be repaired on a real node: it restarts a daemon as systemd would, or removes the cause.
	inject func(ctx context.Context, random *rand.Rand, wait func()) error
}

// faultInjector injects faults into a node. Different faults run in parallel, but a fault never runs in
// parallel with itself.
type faultInjector struct {
	*node.Node

	// registryMu guards no fields. Each request to the registry holds it for reading while the request is
	// served, and hangRegistry holds it for writing for the whole fault. It is never held together with agentMu.
	registryMu sync.RWMutex
	// agentMu guards Node.Agent, so that two faults do not restart the agent at the same time. It is held for
	// the whole fault, including the restart.
	agentMu sync.Mutex
	// truncatedFiles is the set of paths that truncateStateFiles has truncated. No other fault uses it.
	truncatedFiles map[string]bool
}

func newFaultInjector(n *node.Node) *faultInjector {
	f := &faultInjector{Node: n, truncatedFiles: map[string]bool{}}
	n.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(registryDelay)
			f.registryMu.RLock()
			defer f.registryMu.RUnlock()
			if strings.HasPrefix(r.UserAgent(), "containerd/") {
				// containerd resumes a download with an open-ended range, which the test registry does not support.
				r.Header.Del("Range")
			}
			next.ServeHTTP(w, r)
		})
	})
	return f
}

// faults returns every fault. Changing their order changes which faults a seed chooses.
func (f *faultInjector) faults() []fault {
	return []fault{
		{"kill a shim", killRandomShim},
		{"kill the agent", f.killAgent},
		{"kill the gate", f.killGate},
		{"kill containerd", f.killContainerd},
		{"kill kubelet", f.killKubelet},
		{"fill the disk", f.fillDisk},
		{"truncate the state files", f.truncateStateFiles},
		{"hang NVML", f.hangNVML},
		{"hang the registry", f.hangRegistry},
		{"hang the API server", f.hangAPIServer},
	}
}

func killRandomShim(ctx context.Context, random *rand.Rand, _ func()) error {
	return node.Eventually(ctx, node.Timeout(), "a shim to kill", func() error {
		shims := node.Processes(node.ShimPath())
		if len(shims) == 0 {
			return errors.New("no shim is running")
		}
		return syscall.Kill(shims[random.IntN(len(shims))], syscall.SIGKILL)
	})
}

// killAndRestart kills a daemon, calls wait, and then restarts the daemon as systemd would.
func killAndRestart(ctx context.Context, daemon *node.Daemon, wait func()) error {
	daemon.Stop(syscall.SIGKILL)
	wait()
	return daemon.Supervise(ctx)
}

func (f *faultInjector) killAgent(ctx context.Context, _ *rand.Rand, wait func()) error {
	f.agentMu.Lock()
	defer f.agentMu.Unlock()
	return killAndRestart(ctx, f.Agent, wait)
}

func (f *faultInjector) killGate(ctx context.Context, _ *rand.Rand, wait func()) error {
	return killAndRestart(ctx, f.Gate, wait)
}

func (f *faultInjector) killContainerd(ctx context.Context, _ *rand.Rand, wait func()) error {
	return killAndRestart(ctx, f.Containerd, wait)
}

func (f *faultInjector) killKubelet(ctx context.Context, _ *rand.Rand, wait func()) error {
	if err := killAndRestart(ctx, f.Kubelet, wait); err != nil {
		return err
	}
	return f.WaitKubelet(ctx)
}

func (f *faultInjector) fillDisk(_ context.Context, _ *rand.Rand, wait func()) error {
	// ENOSPC is expected, because other processes write to the disk at the same time.
	if err := f.LeaveFree(0); err != nil && !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	wait()
	return f.RemoveBallast()
}

// truncateStateFiles cuts each of gpuguard's state files to a random shorter length. It skips a file that it
// cannot read or truncate, because gpuguard creates and removes files at the same time.
func (f *faultInjector) truncateStateFiles(_ context.Context, random *rand.Rand, _ func()) error {
	truncate := func(path string, _ fs.DirEntry, _ error) error {
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
			return nil
		}
		newSize := random.Int64N(info.Size())
		if err := os.Truncate(path, newSize); err == nil {
			f.truncatedFiles[path] = true
		}
		return nil
	}
	var errs []error
	for _, dir := range []string{paths.Run, paths.State} {
		errs = append(errs, filepath.WalkDir(dir, truncate))
	}
	return errors.Join(errs...)
}

// hangNVML restarts the agent so that its GPU scan hangs in NVML, and no result of an earlier scan exists.
// It runs every step even after an error, so that the agent is always restarted and the hang always ends.
func (f *faultInjector) hangNVML(ctx context.Context, _ *rand.Rand, wait func()) error {
	f.agentMu.Lock()
	defer f.agentMu.Unlock()

	f.Agent.Stop(syscall.SIGTERM)
	hangErr := node.WriteFile(node.NVMLHangFile, "")
	removeScanErr := os.RemoveAll(paths.GPUScan)
	startErr := f.Agent.Start(ctx)
	scanErr := node.Eventually(ctx, node.Timeout(), "a GPU scan to start", func() error {
		if len(node.Processes(agent.ScanCommand)) == 0 {
			return errors.New("no scan is running")
		}
		return nil
	})

	wait()
	resumeErr := os.Remove(node.NVMLHangFile)
	return errors.Join(hangErr, removeScanErr, startErr, scanErr, resumeErr)
}

func (f *faultInjector) hangRegistry(_ context.Context, _ *rand.Rand, wait func()) error {
	f.registryMu.Lock()
	defer f.registryMu.Unlock()
	wait()
	return nil
}

func (f *faultInjector) hangAPIServer(_ context.Context, _ *rand.Rand, wait func()) error {
	stopErr := f.APIServer.Signal(syscall.SIGSTOP)
	wait()
	resumeErr := f.APIServer.Signal(syscall.SIGCONT)
	return errors.Join(stopErr, resumeErr)
}
