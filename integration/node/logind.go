package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/godbus/dbus/v5"
	"github.com/stretchr/testify/require"
)

const (
	systemBus     = "/run/dbus/system_bus_socket"
	busConfigFile = workDir + "/bus.conf"
	// poweredOffFile is created when logind stops waiting for delay locks and starts poweroff.target.
	// [Logind.CancelShutdown] removes it.
	poweredOffFile = systemdDir + "/powered-off"

	logindBusName   = "org.freedesktop.login1"
	logindPath      = "/org/freedesktop/login1"
	logindInterface = "org.freedesktop.login1.Manager"
)

const busConfig = `<busconfig>
  <listen>unix:path=` + systemBus + `</listen>
  <auth>EXTERNAL</auth>
  <policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// Logind is a client of a real systemd-logind that runs on the node's own system bus.
// The systemd behind it is not PID 1, and its poweroff.target only creates a file.
type Logind struct{ bus *dbus.Conn }

// logindUnits writes the config file of the system bus, and returns by name the systemd units that logind needs.
func logindUnits() (map[string]string, error) {
	dbusDaemon, err := debianProgram("dbus-daemon")
	if err != nil {
		return nil, err
	}
	units := map[string]string{
		"dbus.socket": "[Socket]\nListenStream=" + systemBus,
		"dbus.service": "[Unit]\nRequires=dbus.socket\n[Service]\n" +
			"ExecStart=" + dbusDaemon + " --config-file=" + busConfigFile + " --address=systemd: --nofork",
		"systemd-logind.service": "[Unit]\nAfter=dbus.service\n[Service]\nType=notify\n" +
			"ExecStart=" + systemdProgram("systemd-logind"),
		"poweroff.target": "[Unit]\nRequires=off.service\nAfter=off.service",
		"off.service": "[Service]\nType=oneshot\n" +
			fmt.Sprintf("ExecStart=/bin/sh -c 'touch %[1]s; while [ -e %[1]s ]; do sleep 0.2; done'", poweredOffFile),
	}
	if err := WriteFile(busConfigFile, busConfig); err != nil {
		return nil, err
	}
	return units, nil
}

// StartLogind runs logind until the test ends, with InhibitDelayMaxSec set to delay.
// It restarts the agent, which would otherwise take up to 30 s to connect to logind.
func (n *Node) StartLogind(tb testing.TB, delay time.Duration) Logind {
	tb.Helper()
	units, err := logindUnits()
	require.NoError(tb, err)
	config := fmt.Sprintf("[Login]\nInhibitDelayMaxSec=%.0f\n", delay.Seconds())
	require.NoError(tb, WriteFile("/etc/systemd/logind.conf.d/zz-test.conf", config))
	runManager(tb, units, "dbus.service", "systemd-logind.service")

	bus, err := dbus.Connect("unix:path=" + systemBus)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = bus.Close() })
	logind := Logind{bus: bus}

	require.NoError(tb, n.Agent.Restart(tb.Context()))
	require.NoError(tb, logind.WaitLock(tb.Context()))
	return logind
}

func (l Logind) call(ctx context.Context, method string, args ...any) *dbus.Call {
	return l.bus.Object(logindBusName, logindPath).CallWithContext(ctx, logindInterface+"."+method, 0, args...)
}

// WaitLock waits until the agent holds an inhibitor lock that delays shutdown.
func (l Logind) WaitLock(ctx context.Context) error {
	return Eventually(ctx, Timeout(), "the agent's delay lock", func() error {
		reply := l.call(ctx, "ListInhibitors")
		if reply.Err != nil {
			return reply.Err
		}
		locks := fmt.Sprint(reply.Body)
		if !strings.Contains(locks, "shutdown gpuguard") {
			return fmt.Errorf("logind has %s", locks)
		}
		return nil
	})
}

// PowerOff requests a shutdown from logind, as the power button does.
func (l Logind) PowerOff(ctx context.Context) error { return l.call(ctx, "PowerOff", false).Err }

// SendFakeShutdownSignal sends a PrepareForShutdown signal that does not come from logind to every client of the bus.
// Any local user can do that.
func (l Logind) SendFakeShutdownSignal(ctx context.Context) error {
	var names []string
	if err := l.bus.BusObject().CallWithContext(ctx, "org.freedesktop.DBus.ListNames", 0).Store(&names); err != nil {
		return err
	}
	var errs []error
	for _, name := range names {
		message := &dbus.Message{
			Type: dbus.TypeSignal,
			Body: []any{true},
			Headers: map[dbus.HeaderField]dbus.Variant{
				dbus.FieldDestination: dbus.MakeVariant(name),
				dbus.FieldPath:        dbus.MakeVariant(dbus.ObjectPath(logindPath)),
				dbus.FieldInterface:   dbus.MakeVariant(logindInterface),
				dbus.FieldMember:      dbus.MakeVariant("PrepareForShutdown"),
				dbus.FieldSignature:   dbus.MakeVariant(dbus.SignatureOf(true)),
			},
		}
		errs = append(errs, l.bus.Send(message, nil).Err)
	}
	return errors.Join(errs...)
}

// WaitPowerOff waits until logind has stopped waiting for delay locks and continued the shutdown.
// It returns the time at which that happened.
func (Logind) WaitPowerOff(ctx context.Context) (at time.Time, err error) {
	err = Eventually(ctx, Timeout(), "logind to continue the shutdown", func() error {
		info, err := os.Stat(poweredOffFile)
		if err != nil {
			return err
		}
		at = info.ModTime()
		return nil
	})
	return at, err
}

// CancelShutdown waits until logind has continued the shutdown, and then ends the shutdown.
// It returns when the agent holds its delay lock again.
func (l Logind) CancelShutdown(ctx context.Context) error {
	if _, err := l.WaitPowerOff(ctx); err != nil {
		return err
	}
	if err := os.Remove(poweredOffFile); err != nil {
		return err
	}
	return l.WaitLock(ctx)
}
