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
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// settingsPeriod is how soon the sources follow an edit of the settings.
	settingsPeriod = 4 * time.Second
	// lastWordTime is for the Events that are still to go out at a shutdown.
	lastWordTime = 3 * time.Second
)

var herald = source.Publisher{Store: paths.Notices, ShimSockets: paths.ShimSockets}

// runNoticeSources runs the sources of notices, and starts them anew when their settings change.
func (a *agent) runNoticeSources(ctx context.Context) error {
	// The last agent may have ended between posting a notice and telling of it.
	herald.Broadcast(ctx)
	for ctx.Err() == nil {
		settings := a.noticeConfig(ctx)
		round, end := context.WithCancel(ctx)
		var sources sync.WaitGroup
		sources.Go(func() { herald.Watch(round, settings, a.nodeConfig) })
		if settings.Shutdown {
			sources.Go(func() { herald.WatchLogind(round, stopTime(settings)) })
		}
		for ctx.Err() == nil && a.noticeConfig(ctx) == settings {
			clock.Sleep(ctx, settingsPeriod)
		}
		end()
		sources.Wait()
	}
	return nil
}

func (a *agent) noticeConfig(ctx context.Context) config.Notices {
	settings := a.config.Current(ctx)
	if settings.Checkpoint.Mode == config.Off {
		return config.Notices{Cloud: config.CloudNone}
	}
	return settings.Notices
}

func (a *agent) nodeConfig() eviction.NodeConfig {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.kubelet.NodeConfig
}

// stopTime is how long the agent can hold up a shutdown by not stopping. It
// takes the shipped unit, which the containers are ordered against.
func stopTime(settings config.Notices) time.Duration {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return 0
	}
	return settings.ShutdownTime.Duration
}

// waitForShutdown runs when the agent is told to stop. If the machine is going
// down, it returns only once the jobs are done: logind waits 5 s by default.
func (a *agent) waitForShutdown(ctx context.Context) {
	settings := a.noticeConfig(ctx)
	left := stopTime(settings)
	if !settings.Shutdown || left == 0 || !source.SystemStopping(ctx) {
		return
	}
	_, notifyErr := daemon.SdNotify(false, fmt.Sprintf("EXTEND_TIMEOUT_USEC=%d", (left+2*lastWordTime).Microseconds()))
	if err := errors.Join(notifyErr, herald.WaitForShutdown(ctx, left)); err != nil {
		log.G(ctx).WithError(err).Error("jobs may get less time than the shutdown has")
	}
	ctx, cancel := context.WithTimeout(ctx, lastWordTime)
	defer cancel()
	a.outbox.flush(ctx)
}
