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

// listen takes the socket from systemd, which holds it open between two gates, or else binds it.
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

// answerSystemd feeds systemd's watchdog for as long as the gate answers calls.
func answerSystemd(ctx context.Context) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			log.G(ctx).WithError(err).Warn("cannot reach systemd")
		}
	}
	notify(daemon.SdNotifyReady)
	limit, _ := daemon.SdWatchdogEnabled(false)
	if limit == 0 {
		return
	}
	for ticks := time.Tick(limit / 4); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		asking, cancel := context.WithTimeout(ctx, limit/2)
		if _, err := api.PingMethod.Call(asking, paths.GateSocket, struct{}{}); err == nil {
			notify(daemon.SdNotifyWatchdog)
		}
		cancel()
	}
}
