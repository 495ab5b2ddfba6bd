package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/containerd/log"
	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/gpuguard/gpuguard/hooks/notice/source"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
)

const (
	// configPollInterval is how soon the notice sources and the metrics server see an edit of the config file.
	configPollInterval = 4 * time.Second
	// eventFlushTimeout is how long the agent waits for unsent Events when the machine shuts down.
	eventFlushTimeout = 3 * time.Second
)

// runNoticeSources runs the sources of notices until ctx ends, and restarts them when their config changes.
func (a *agent) runNoticeSources(ctx context.Context) {
	// The previous agent process may have exited after it stored a notice, but before it notified the shims.
	a.publisher.Broadcast(ctx)
	node := source.Node{Config: a.nodeConfig, SizedPullIsWriting: sizedPullIsWriting}
	for ctx.Err() == nil {
		cfg := a.noticeConfig(ctx)
		sourcesCtx, stopSources := context.WithCancel(ctx)
		var sources sync.WaitGroup
		sources.Go(func() { a.publisher.Watch(sourcesCtx, cfg, node) })
		if cfg.Shutdown {
			sources.Go(func() { a.publisher.WatchLogind(sourcesCtx, maxStopDelay(cfg)) })
		}

		for ctx.Err() == nil && a.noticeConfig(ctx) == cfg {
			clock.Sleep(ctx, configPollInterval)
		}
		stopSources()
		sources.Wait()
	}
}

// noticeConfig returns the config of the notice sources. If Checkpoint is off, every source is disabled.
func (a *agent) noticeConfig(ctx context.Context) config.Notices {
	cfg := a.config.Current(ctx)
	if cfg.Checkpoint.Mode == config.Off {
		return config.Notices{Cloud: config.CloudNone}
	}
	return cfg.Notices
}

// maxStopDelay returns how long the agent can delay a shutdown by not exiting when systemd stops it.
// That works only under gpuguard's own systemd unit, which systemd stops before the containers.
// systemd sets NOTIFY_SOCKET for that unit.
func maxStopDelay(cfg config.Notices) time.Duration {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return 0
	}
	return cfg.ShutdownTime.Duration
}

// waitForShutdown runs when the agent receives a signal to stop. If the machine is shutting down, it
// returns only when the workloads have saved their checkpoints or notices.shutdown_time is over.
// The logind delay lock is not enough for that, because logind waits only 5 s by default.
func (a *agent) waitForShutdown(ctx context.Context) {
	cfg := a.noticeConfig(ctx)
	delay := maxStopDelay(cfg)
	if !cfg.Shutdown || delay == 0 || !source.SystemStopping(ctx) {
		return
	}

	// Wait for the workloads even if systemd's stop timeout cannot be extended.
	stopTimeout := delay + 2*eventFlushTimeout
	_, notifyErr := daemon.SdNotify(false, fmt.Sprintf("EXTEND_TIMEOUT_USEC=%d", stopTimeout.Microseconds()))
	waitErr := a.publisher.WaitForShutdown(ctx, delay)
	if err := errors.Join(notifyErr, waitErr); err != nil {
		log.G(ctx).WithError(err).Error("workloads may get less than the configured shutdown time")
	}

	ctx, cancel := context.WithTimeout(ctx, eventFlushTimeout)
	defer cancel()
	a.outbox.flush(ctx)
}
