package source

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/containerd/log"
	"github.com/godbus/dbus/v5"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	// shutdownSource is the Source of the notice for a shutdown.
	shutdownSource = "logind"

	// maxBusRetryInterval is the longest wait between attempts to reach logind.
	// It sets the retry rate on a node that has no logind.
	maxBusRetryInterval = 30 * time.Second
	// signalBufferSize is the capacity of the channel that receives D-Bus signals.
	signalBufferSize = 16
	// shutdownBroadcastWait is the longest that WaitForShutdown waits for its
	// broadcast before it starts to wait for the workloads.
	shutdownBroadcastWait = time.Second
)

// WatchLogind delays every shutdown until the workloads have finished. It runs
// until ctx is done, and reconnects to logind after an error.
//
// stopTime is how long the agent can keep systemd from stopping the containers,
// whatever logind's own delay is.
func (p Publisher) WatchLogind(ctx context.Context, stopTime time.Duration) {
	logged := false
	backoff := retryInterval
	for ctx.Err() == nil {
		start := time.Now()
		err := p.watchBus(ctx, stopTime)
		// If the connection worked for a while, this is a new outage.
		if time.Since(start) > maxBusRetryInterval {
			backoff = retryInterval
			logged = false
		}
		if ctx.Err() == nil && !logged {
			logged = true
			log.G(ctx).WithError(err).Warn("cannot watch logind for shutdowns; retrying")
		}
		clock.Sleep(ctx, backoff)
		backoff = min(2*backoff, maxBusRetryInterval)
	}
}

// watchBus connects to the system bus and handles shutdowns until an error
// occurs or the connection closes. It never returns nil.
func (p Publisher) watchBus(ctx context.Context, stopTime time.Duration) error {
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return fmt.Errorf("connect to the system bus: %w", err)
	}
	defer conn.Close()

	signals := make(chan *dbus.Signal, signalBufferSize)
	conn.Signal(signals)
	err = conn.AddMatchSignalContext(ctx,
		dbus.WithMatchSender(logindName),
		dbus.WithMatchInterface(logindManager),
		dbus.WithMatchMember("PrepareForShutdown"),
	)
	if err != nil {
		return err
	}

	manager := conn.Object(logindName, logindPath)
	// delayLock is logind's inhibitor lock, or nil while the agent does not hold
	// it. It guards no data. Closing a nil file is harmless.
	var delayLock *os.File
	defer func() { _ = delayLock.Close() }()
	for {
		// Any user can send a forged signal directly to this connection. So a
		// signal only triggers a read of the property, and the property decides.
		shuttingDown, err := readProperty[bool](ctx, manager, logindManager, "PreparingForShutdown")
		if err != nil {
			return err
		}

		if shuttingDown {
			delay, _ := readMaxDelay(ctx, manager)
			// The time must be positive, or the notice would be only a warning.
			if err := p.WaitForShutdown(ctx, max(delay, stopTime, time.Millisecond)); err != nil {
				return err
			}
			// Releasing the lock lets the shutdown continue.
			_ = delayLock.Close()
			delayLock = nil
		} else {
			if err := p.withdrawShutdownNotice(ctx); err != nil {
				return err
			}
			if delayLock == nil {
				delayLock, err = takeDelayLock(ctx, manager)
				if err != nil {
					return err
				}
			}
		}

		if _, open := <-signals; !open {
			return errors.New("the connection to the system bus has closed")
		}
	}
}

// withdrawShutdownNotice withdraws the shutdown notice, unless systemd is
// shutting the node down without logind.
func (p Publisher) withdrawShutdownNotice(ctx context.Context) error {
	_, exists := p.Store.Get(shutdownSource)
	if !exists || SystemStopping(ctx) {
		return nil
	}
	return p.publish(ctx, shutdownSource, nil)
}

// WaitForShutdown raises the shutdown notice, and blocks until all workloads
// have finished or the notice's deadline has passed. The deadline is timeLeft
// from now, unless the notice already exists with an earlier deadline.
func (p Publisher) WaitForShutdown(ctx context.Context, timeLeft time.Duration) error {
	n, broadcastDone, err := p.raise(ctx, shutdownSource, &event{
		id:       "shutdown",
		reason:   "the node is shutting down",
		detail:   journal.DetailNodeShutdown,
		timeLeft: timeLeft,
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, n.Deadline)
	defer cancel()

	// Let the broadcast finish first. Otherwise the calls of WaitForWorkloads
	// would compete with the calls that make the shims signal the workloads.
	select {
	case <-broadcastDone:
	case <-time.After(shutdownBroadcastWait):
	}

	if err := notice.WaitForWorkloads(ctx, p.ShimSockets); err != nil {
		log.G(ctx).WithError(err).Warn("not every workload finished before the shutdown deadline")
	} else {
		log.G(ctx).Info("no workload delays the shutdown any longer")
	}
	return nil
}
