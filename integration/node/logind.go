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
	systemBus = "/run/dbus/system_bus_socket"
	// poweredOffFile exists from when logind has stopped waiting until the shutdown is called off.
	poweredOffFile = systemdDir + "/powered-off"
)

const busConfig = `<busconfig>
  <listen>unix:path=` + systemBus + `</listen>
  <auth>EXTERNAL</auth>
  <policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

// Logind is a real logind on a bus of the node's own. Its systemd is not PID 1,
// and has a poweroff.target that only makes a file.
type Logind struct{ bus *dbus.Conn }

func logindUnits() (map[string]string, error) {
	daemon, err := debianProgram("dbus-daemon")
	return map[string]string{
		"dbus.socket":            "[Socket]\nListenStream=" + systemBus,
		"dbus.service":           "[Unit]\nRequires=dbus.socket\n[Service]\nExecStart=" + daemon + " --config-file=" + workDir + "/bus.conf --address=systemd: --nofork",
		"systemd-logind.service": "[Unit]\nAfter=dbus.service\n[Service]\nType=notify\nExecStart=" + systemdProgram("systemd-logind"),
		"poweroff.target":        "[Unit]\nRequires=off.service\nAfter=off.service",
		"off.service":            fmt.Sprintf("[Service]\nType=oneshot\nExecStart=/bin/sh -c 'touch %[1]s; while [ -e %[1]s ]; do sleep 0.2; done'", poweredOffFile),
	}, errors.Join(err, WriteFile(workDir+"/bus.conf", busConfig))
}

// StartLogind runs one until the test ends, with the given InhibitDelayMaxSec.
// It restarts the agent, which would take up to 30 s to find it.
func (n *Node) StartLogind(tb testing.TB, delay time.Duration) Logind {
	tb.Helper()
	units, err := logindUnits()
	require.NoError(tb, errors.Join(err, WriteFile("/etc/systemd/logind.conf.d/zz-test.conf", fmt.Sprintf("[Login]\nInhibitDelayMaxSec=%.0f\n", delay.Seconds()))))
	runManager(tb, units, "dbus.service", "systemd-logind.service")
	bus, err := dbus.Connect("unix:path=" + systemBus)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = bus.Close() })
	l := Logind{bus}
	require.NoError(tb, n.Agent.Restart(tb.Context()))
	require.NoError(tb, l.WaitLock(tb.Context()))
	return l
}

func (l Logind) call(ctx context.Context, method string, args ...any) *dbus.Call {
	return l.bus.Object("org.freedesktop.login1", "/org/freedesktop/login1").CallWithContext(ctx, "org.freedesktop.login1.Manager."+method, 0, args...)
}

// WaitLock waits until the agent delays a shutdown.
func (l Logind) WaitLock(ctx context.Context) error {
	return Eventually(ctx, Timeout(), "the agent's delay lock", func() error {
		locks := l.call(ctx, "ListInhibitors")
		if listed := fmt.Sprint(locks.Body); locks.Err == nil && !strings.Contains(listed, "shutdown gpuguard") {
			return fmt.Errorf("logind has %s", listed)
		}
		return locks.Err
	})
}

// PowerOff asks for what the power button does.
func (l Logind) PowerOff(ctx context.Context) error { return l.call(ctx, "PowerOff", false).Err }

// Forge sends every client the signal of a shutdown, as any local user can.
func (l Logind) Forge(ctx context.Context) error {
	var names []string
	err := l.bus.BusObject().CallWithContext(ctx, "org.freedesktop.DBus.ListNames", 0).Store(&names)
	for _, name := range names {
		err = errors.Join(err, l.bus.Send(&dbus.Message{Type: dbus.TypeSignal, Body: []any{true}, Headers: map[dbus.HeaderField]dbus.Variant{
			dbus.FieldDestination: dbus.MakeVariant(name),
			dbus.FieldPath:        dbus.MakeVariant(dbus.ObjectPath("/org/freedesktop/login1")),
			dbus.FieldInterface:   dbus.MakeVariant("org.freedesktop.login1.Manager"),
			dbus.FieldMember:      dbus.MakeVariant("PrepareForShutdown"),
			dbus.FieldSignature:   dbus.MakeVariant(dbus.SignatureOf(true)),
		}}, nil).Err)
	}
	return err
}

// WaitOff returns the time at which logind stopped waiting.
func (Logind) WaitOff(ctx context.Context) (at time.Time, err error) {
	err = Eventually(ctx, Timeout(), "logind to go on with the shutdown", func() error {
		info, err := os.Stat(poweredOffFile)
		if err == nil {
			at = info.ModTime()
		}
		return err
	})
	return at, err
}

// CancelShutdown ends a shutdown that logind has gone on with, and waits for the agent's next lock.
func (l Logind) CancelShutdown(ctx context.Context) error {
	_, err := l.WaitOff(ctx)
	return errors.Join(err, os.Remove(poweredOffFile), l.WaitLock(ctx))
}
