package source

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/godbus/dbus/v5"
)

const (
	logindName    = "org.freedesktop.login1"
	logindPath    = "/org/freedesktop/login1"
	logindManager = logindName + ".Manager"

	systemdName    = "org.freedesktop.systemd1"
	systemdPath    = "/org/freedesktop/systemd1"
	systemdManager = systemdName + ".Manager"

	// inhibitorName is the owner of the agent's lock, as systemd-inhibit lists it.
	inhibitorName = "gpuguard"

	busTimeout = 5 * time.Second
	// MaxDelay is the longest shutdown delay that this package reports. It stands
	// for InhibitDelayMaxSec=infinity.
	MaxDelay = 24 * time.Hour
)

// takeDelayLock takes a shutdown inhibitor lock from logind. Closing the file
// releases the lock.
//
// The mode is "delay", not "block". A blocking lock would make logind ignore the
// power button, and a cloud then cuts the power.
func takeDelayLock(ctx context.Context, manager dbus.BusObject) (*os.File, error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	const why = "Jobs are given time to save"
	call := manager.CallWithContext(ctx, logindManager+".Inhibit", 0, "shutdown", inhibitorName, why, "delay")
	var fd dbus.UnixFD
	if err := call.Store(&fd); err != nil {
		return nil, fmt.Errorf("take logind's delay lock: %w", err)
	}
	// A child process that inherited the descriptor, such as a GPU scan that is
	// stuck in the driver, would keep the lock held.
	syscall.CloseOnExec(int(fd))
	return os.NewFile(uintptr(fd), "logind's delay lock"), nil
}

// readMaxDelay returns logind's InhibitDelayMaxSec, capped at MaxDelay.
func readMaxDelay(ctx context.Context, manager dbus.BusObject) (time.Duration, error) {
	microseconds, err := readProperty[uint64](ctx, manager, logindManager, "InhibitDelayMaxUSec")
	microseconds = min(microseconds, uint64(MaxDelay.Microseconds()))
	return time.Duration(microseconds) * time.Microsecond, err
}

// LogindStatus describes what the running logind would do in a shutdown.
type LogindStatus struct {
	// Delay is the longest time that logind waits for a delay lock to be released.
	Delay time.Duration
	// Locked is true if the agent holds a lock, so that logind would wait for the agent.
	Locked bool
}

// QueryLogind reads logind's status over the system bus.
func QueryLogind(ctx context.Context) (LogindStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	var status LogindStatus
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return status, fmt.Errorf("connect to the system bus: %w", err)
	}
	defer conn.Close()

	manager := conn.Object(logindName, logindPath)
	status.Delay, err = readMaxDelay(ctx, manager)
	if err != nil {
		return status, err
	}

	// The order of the fields is the order in logind's reply.
	var inhibitors []struct {
		What string
		Who  string
		Why  string
		Mode string
		UID  uint32
		PID  uint32
	}
	err = manager.CallWithContext(ctx, logindManager+".ListInhibitors", 0).Store(&inhibitors)
	for _, inhibitor := range inhibitors {
		if inhibitor.Who == inhibitorName {
			status.Locked = true
		}
	}
	return status, err
}

// SystemStopping reports whether systemd is shutting the machine down. This also
// detects a shutdown that was requested from systemd directly, without logind.
// It returns false if systemd cannot be reached.
func SystemStopping(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	conn, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return false
	}
	defer conn.Close()

	state, _ := readProperty[string](ctx, conn.Object(systemdName, systemdPath), systemdManager, "SystemState")
	return state == "stopping"
}

func readProperty[T any](ctx context.Context, object dbus.BusObject, iface, name string) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	call := object.CallWithContext(ctx, "org.freedesktop.DBus.Properties.Get", 0, iface, name)
	var value T
	if err := call.Store(&value); err != nil {
		return value, fmt.Errorf("read %s: %w", name, err)
	}
	return value, nil
}
