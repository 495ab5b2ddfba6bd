package checkpoint

import (
	"context"
	"slices"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
)

// ReadNotices acts on the stored notices, and returns how many containers it has signalled.
func (s *Supervisor) ReadNotices() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loadNotices()
	return s.run()
}

// AwaitSaves acts on the stored notices, and returns once the pod needs no more of the time that they give.
func (s *Supervisor) AwaitSaves(ctx context.Context) error {
	s.mu.Lock()
	done := s.when(func() bool { return !s.machine.NeedsNode() && s.marking == 0 })
	s.loadNotices()
	s.run()
	s.mu.Unlock()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// when returns a channel that is closed after the first run of the machine after which condition is true.
// The caller holds mu, which is also held when condition is called.
func (s *Supervisor) when(condition func() bool) <-chan struct{} {
	done := make(chan struct{})
	s.waiters = append(s.waiters, func() bool {
		if !condition() {
			return false
		}
		close(done)
		return true
	})
	return done
}

// loadNotices reads the config and the notices. The caller holds mu.
func (s *Supervisor) loadNotices() {
	notices, err := s.env.Notices.List()
	if err != nil {
		log.G(s.ctx).WithError(err).Error("cannot read a notice")
	}
	s.notices = notices
	s.loadConfig()
}

// loadConfig reads the config, and tells the machine about the node. The caller holds mu.
func (s *Supervisor) loadConfig() {
	s.config = s.env.Config()
	enforcing := s.config.Mode == config.Enforce
	node := sequence.Node{Notices: slices.Clone(s.notices), Enforcing: enforcing, StopOnShutdown: enforcing && s.pod.actsOnNotices()}

	// Kubelet's graceful shutdown runs the preStop hooks, and stops the native sidecars last.
	// So the stop is left to kubelet, and a workload can count only on the time that kubelet gives.
	if i := slices.IndexFunc(node.Notices, notice.Notice.IsShutdown); i >= 0 {
		if grace := s.env.NodeConfig().ShutdownGrace.Duration; grace > 0 {
			node.StopOnShutdown = false
			shutdown := &node.Notices[i]
			if kubeletDeadline := shutdown.Raised.Add(grace); kubeletDeadline.Before(shutdown.Deadline) {
				shutdown.Deadline = kubeletDeadline
			}
		}
	}
	s.machine.SetNode(node)
}
