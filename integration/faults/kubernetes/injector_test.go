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

// A fault breaks something, lets that last, and then does only what systemd or the passing of the cause would.
type fault struct {
	name   string
	strike func(ctx context.Context, random *rand.Rand, last func()) error
}

// saboteur has the faults of a node.
type saboteur struct {
	*node.Node

	// registryHang is held while the registry answers nothing.
	registryHang sync.RWMutex
	// agent keeps two faults from restarting it at once.
	agent     sync.Mutex
	truncated map[string]bool
}

func newSaboteur(n *node.Node) *saboteur {
	s := &saboteur{Node: n, truncated: map[string]bool{}}
	n.Registry.Intercept(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// A pull has to last, to be hit.
			time.Sleep(registryDelay)
			s.registryHang.RLock()
			defer s.registryHang.RUnlock()
			if strings.HasPrefix(r.UserAgent(), "containerd/") {
				// It resumes with an open range, which the registry behind does not serve.
				r.Header.Del("Range")
			}
			next.ServeHTTP(w, r)
		})
	})
	return s
}

func (s *saboteur) faults() []fault {
	return []fault{
		{"kill a shim", killAShim},
		{"kill the agent", func(ctx context.Context, _ *rand.Rand, last func()) error {
			s.agent.Lock()
			defer s.agent.Unlock()
			return crash(ctx, s.Agent, last)
		}},
		{"kill the gate", func(ctx context.Context, _ *rand.Rand, last func()) error { return crash(ctx, s.Gate, last) }},
		{"kill containerd", func(ctx context.Context, _ *rand.Rand, last func()) error { return crash(ctx, s.Containerd, last) }},
		{"kill kubelet", func(ctx context.Context, _ *rand.Rand, last func()) error {
			return errors.Join(crash(ctx, s.Kubelet, last), s.AwaitKubelet(ctx))
		}},
		{"fill the disk", s.fillTheDisk},
		{"truncate the state files", s.truncateState},
		{"hang NVML", s.hangNVML},
		{"hang the registry", func(_ context.Context, _ *rand.Rand, last func()) error {
			s.registryHang.Lock()
			defer s.registryHang.Unlock()
			last()
			return nil
		}},
		{"hang the API server", func(_ context.Context, _ *rand.Rand, last func()) error {
			err := s.APIServer.Signal(syscall.SIGSTOP)
			last()
			return errors.Join(err, s.APIServer.Signal(syscall.SIGCONT))
		}},
	}
}

func crash(ctx context.Context, daemon *node.Daemon, last func()) error {
	daemon.Stop(syscall.SIGKILL)
	last()
	return daemon.Supervise(ctx)
}

func killAShim(ctx context.Context, random *rand.Rand, _ func()) error {
	return node.Eventually(ctx, node.Timeout(), "a shim to kill", func() error {
		shims := node.Processes(node.ShimPath())
		if len(shims) == 0 {
			return errors.New("none runs")
		}
		return syscall.Kill(shims[random.IntN(len(shims))], syscall.SIGKILL)
	})
}

func (s *saboteur) fillTheDisk(_ context.Context, _ *rand.Rand, last func()) error {
	// Others write too.
	if err := s.LeaveFree(0); err != nil && !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	last()
	return s.RemoveBallast()
}

func (s *saboteur) truncateState(_ context.Context, random *rand.Rand, _ func()) (err error) {
	for _, dir := range []string{paths.Run, paths.State} {
		err = errors.Join(err, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() > 0 && os.Truncate(path, random.Int64N(info.Size())) == nil {
				s.truncated[path] = true
			}
			return nil
		}))
	}
	return err
}

// hangNVML leaves a new agent's scan of the driver stuck, with no result of an earlier one.
func (s *saboteur) hangNVML(ctx context.Context, _ *rand.Rand, last func()) error {
	s.agent.Lock()
	defer s.agent.Unlock()
	s.Agent.Stop(syscall.SIGTERM)
	err := errors.Join(node.WriteFile(node.NVMLHangs, ""), os.RemoveAll(paths.GPUScan), s.Agent.Start(ctx))
	err = errors.Join(err, node.Eventually(ctx, node.Timeout(), "a scan", func() error {
		if len(node.Processes(agent.ScanCommand)) == 0 {
			return errors.New("none runs")
		}
		return nil
	}))
	last()
	return errors.Join(err, os.Remove(node.NVMLHangs))
}
