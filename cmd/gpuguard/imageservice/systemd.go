package imageservice

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/containerd/log"
	"github.com/coreos/go-systemd/v22/activation"
	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/storage/api"
)

// listen returns the socket that systemd has passed, or binds the socket if systemd has passed none.
// systemd keeps the socket open while the gate restarts.
func listen(ctx context.Context) (net.Listener, error) {
	listeners, err := activation.Listeners()
	switch {
	case err != nil:
		return nil, err
	case len(listeners) == 0:
		return socket.Listen(ctx, paths.GateSocket)
	case len(listeners) > 1 || listeners[0] == nil:
		return nil, errors.New("gpuguard-gate.socket must have exactly one ListenStream")
	}
	if address := listeners[0].Addr().String(); address != paths.GateSocket {
		return nil, fmt.Errorf("gpuguard-gate.socket listens on %s, and not on %s", address, paths.GateSocket)
	}
	return listeners[0], nil
}

// notifySystemd tells systemd that the gate is ready. It then resets systemd's watchdog timer
// for as long as the gate answers calls on its own socket.
func notifySystemd(ctx context.Context) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.G(ctx).WithError(err).Warn("cannot notify systemd")
		}
	}
	notify(daemon.SdNotifyReady)
	watchdogTimeout, _ := daemon.SdWatchdogEnabled(false)
	if watchdogTimeout == 0 {
		return
	}
	ticks := time.Tick(watchdogTimeout / 4)
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		pingCtx, cancel := context.WithTimeout(ctx, watchdogTimeout/2)
		if _, err := api.PingMethod.Call(pingCtx, paths.GateSocket, struct{}{}); err == nil {
			notify(daemon.SdNotifyWatchdog)
		}
		cancel()
	}
}
