package source

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/containerd/log"
	"github.com/godbus/dbus/v5"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	// shutdownSource is the name of the shutdown's notice.
	shutdownSource = "logind"

	inhibitorName = "gpuguard"

	logindName    = "org.freedesktop.login1"
	logindPath    = "/org/freedesktop/login1"
	logindManager = logindName + ".Manager"

	busTimeout = 5 * time.Second
	// maxBusRetryInterval paces the attempts on a node that has no logind.
	maxBusRetryInterval = 30 * time.Second
	// MaxDelay stands for InhibitDelayMaxSec=infinity.
	MaxDelay = 24 * time.Hour
)

// WatchLogind delays each shutdown until every job is done, until ctx ends.
// stopTime is how long the agent can keep systemd from the containers in any case.
func (h Publisher) WatchLogind(ctx context.Context, stopTime time.Duration) {
	reported := false
	for pause := retryInterval; ctx.Err() == nil; pause = min(2*pause, maxBusRetryInterval) {
		began := time.Now()
		err := h.watchBus(ctx, stopTime)
		if time.Since(began) > maxBusRetryInterval {
			pause, reported = retryInterval, false
		}
		if ctx.Err() == nil && !reported {
			reported = true
			log.G(ctx).WithError(err).Warn("logind will not announce a shutdown; trying on")
		}
		clock.Sleep(ctx, pause)
	}
}

// watchBus returns when the connection has failed.
func (h Publisher) watchBus(ctx context.Context, stopTime time.Duration) error {
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return fmt.Errorf("connect to the system bus: %w", err)
	}
	defer conn.Close()
	changed := make(chan *dbus.Signal, 16)
	conn.Signal(changed)
	err = conn.AddMatchSignalContext(ctx, dbus.WithMatchSender(logindName), dbus.WithMatchInterface(logindManager), dbus.WithMatchMember("PrepareForShutdown"))
	if err != nil {
		return err
	}
	manager := conn.Object(logindName, logindPath)
	var lock *os.File
	defer func() { _ = lock.Close() }()
	for {
		// Any user can send the signal to one connection, so only the property counts.
		preparing, err := readProperty[bool](ctx, manager, logindManager, "PreparingForShutdown")
		if err != nil {
			return err
		}
		if preparing {
			delay, _ := readMaxDelay(ctx, manager)
			err = h.WaitForShutdown(ctx, max(delay, stopTime, time.Millisecond))
			_, lock = lock.Close(), nil
		} else if err = h.withdrawShutdownNotice(ctx); err == nil && lock == nil {
			lock, err = takeDelayLock(ctx, manager)
		}
		if err != nil {
			return err
		}
		if _, open := <-changed; !open {
			return errors.New("the system bus has closed")
		}
	}
}

// withdrawShutdownNotice withdraws the notice, unless systemd is shutting down without logind.
func (h Publisher) withdrawShutdownNotice(ctx context.Context) error {
	if _, standing := h.Store.Get(shutdownSource); !standing || SystemStopping(ctx) {
		return nil
	}
	return h.publish(ctx, shutdownSource, nil)
}

// takeDelayLock takes a delay lock. One that blocks would make logind ignore the power
// button, and a cloud then cuts the power.
func takeDelayLock(ctx context.Context, manager dbus.BusObject) (*os.File, error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	var fd dbus.UnixFD
	if err := manager.CallWithContext(ctx, logindManager+".Inhibit", 0, "shutdown", inhibitorName, "Jobs are given time to save", "delay").Store(&fd); err != nil {
		return nil, fmt.Errorf("take logind's delay lock: %w", err)
	}
	// A child that inherited it, such as a scan of a hung driver, would keep the lock.
	syscall.CloseOnExec(int(fd))
	return os.NewFile(uintptr(fd), "logind's delay lock"), nil
}

func readMaxDelay(ctx context.Context, manager dbus.BusObject) (time.Duration, error) {
	delay, err := readProperty[uint64](ctx, manager, logindManager, "InhibitDelayMaxUSec")
	return time.Duration(min(delay, uint64(MaxDelay.Microseconds()))) * time.Microsecond, err
}

// LogindStatus is what the running one would do in a shutdown.
type LogindStatus struct {
	// Delay is the longest that it waits, and Locked whether it waits for the agent.
	Delay  time.Duration
	Locked bool
}

// QueryLogind asks over the system bus.
func QueryLogind(ctx context.Context) (l LogindStatus, err error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return l, fmt.Errorf("connect to the system bus: %w", err)
	}
	defer conn.Close()
	manager := conn.Object(logindName, logindPath)
	if l.Delay, err = readMaxDelay(ctx, manager); err != nil {
		return l, err
	}
	var locks []struct {
		What, Who, Why, Mode string
		UID, PID             uint32
	}
	err = manager.CallWithContext(ctx, logindManager+".ListInhibitors", 0).Store(&locks)
	for _, lock := range locks {
		l.Locked = l.Locked || lock.Who == inhibitorName
	}
	return l, err
}

func readProperty[T any](ctx context.Context, object dbus.BusObject, iface, name string) (value T, err error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	if err := object.CallWithContext(ctx, "org.freedesktop.DBus.Properties.Get", 0, iface, name).Store(&value); err != nil {
		return value, fmt.Errorf("read %s: %w", name, err)
	}
	return value, nil
}

// SystemStopping reports whether systemd is shutting the machine down, which it
// can be asked to do without logind.
func SystemStopping(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return false
	}
	defer conn.Close()
	state, _ := readProperty[string](ctx, conn.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1"), "org.freedesktop.systemd1.Manager", "SystemState")
	return state == "stopping"
}

// WaitForShutdown announces a shutdown, unless it is known, and returns once every job is done or its time is up.
func (h Publisher) WaitForShutdown(ctx context.Context, left time.Duration) error {
	n, told, err := h.raise(ctx, shutdownSource, &event{id: "shutdown", reason: "the node is shutting down", detail: journal.DetailNodeShutdown, timeLeft: left})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, n.Deadline)
	defer cancel()
	// These calls would otherwise compete with those that bring the signals.
	select {
	case <-told:
	case <-time.After(time.Second):
	}
	if err := notice.WaitForWorkloads(ctx, h.ShimSockets); err != nil {
		log.G(ctx).WithError(err).Warn("not every job was done in the shutdown's time")
	} else {
		log.G(ctx).Info("no job delays the shutdown any longer")
	}
	return nil
}
