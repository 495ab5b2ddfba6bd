package install

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/nvidia/allocation/podresources"
	"github.com/gpuguard/gpuguard/storage/api"
)

const (
	pollPeriod = 250 * time.Millisecond
	// gateTimeout allows a gate that has just started the time to see kubelet.
	gateTimeout = 40 * time.Second
)

// errStaleConfig marks a daemon that is known to run with other settings than its files have.
var errStaleConfig = errors.New("it does not follow its files")

// waitFor returns check's last complaint if the time runs out.
func waitFor(ctx context.Context, limit time.Duration, check func(context.Context) error) error {
	var last error
	err := wait.PollUntilContextTimeout(ctx, pollPeriod, limit, true, func(ctx context.Context) (bool, error) {
		err := check(ctx)
		if last == nil || ctx.Err() == nil {
			last = err
		}
		return err == nil, nil
	})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("after %s: %w", limit, last)
	}
	return err
}

func (p *Plan) liveHandlers(ctx context.Context) (containerd.Handlers, error) {
	conn, err := containerd.Dial(p.layout.Containerd.Socket)
	if err != nil {
		return containerd.Handlers{}, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	handlers, err := containerd.ListHandlers(ctx, conn)
	if err != nil {
		err = fmt.Errorf("containerd's CRI does not answer: %w", err)
	}
	return handlers, err
}

// checkContainerdConfigActive returns nil if the running containerd has the handler that its files give it, or none.
func (p *Plan) checkContainerdConfigActive(ctx context.Context) error {
	handlers, err := p.liveHandlers(ctx)
	if err != nil {
		return err
	}
	switch live := handlers.ByName[containerd.HandlerName]; {
	case p.handler == nil && live.IsGuarded():
		return fmt.Errorf("containerd still has the handler: %w", errStaleConfig)
	case p.handler != nil && !live.Matches(*p.handler):
		return fmt.Errorf("containerd does not have the handler: %w", errStaleConfig)
	}
	return nil
}

// checkKubeletConfigActive returns nil if the running kubelet uses the gate exactly if its files say so.
// One that has just started has connected by now, if it is going to.
func (p *Plan) checkKubeletConfigActive(ctx context.Context, justStarted bool) error {
	k, err := kubelet.Find(ctx)
	if k.Startup.Process == 0 {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, gateTimeout)
	defer cancel()
	clients, err := api.ClientsMethod.Call(ctx, paths.GateSocket, struct{}{})
	uses, sure := clients.Serves(int(k.Startup.Process))
	if err == nil && !sure && !justStarted {
		uses, err = api.WaitServes(ctx, paths.GateSocket, int(k.Startup.Process))
	}
	switch {
	case err != nil && (p.gateConfigured || !errors.Is(err, api.ErrNoGate)):
		return err
	case p.gateConfigured && !uses:
		return fmt.Errorf("kubelet does not use the gate: %w", errStaleConfig)
	case !p.gateConfigured && (uses || socket.IsGate(k.Startup.ImageEndpoint)):
		return fmt.Errorf("kubelet still uses the gate: %w", errStaleConfig)
	}
	return nil
}

// checkKubeletResponding returns nil once a kubelet has got through its start.
func (p *Plan) checkKubeletResponding(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := podresources.List(ctx, p.layout.KubeletRoot); err != nil {
		return fmt.Errorf("kubelet does not answer: %w", err)
	}
	return nil
}

// checkGateServing makes the call that kubelet cannot start without.
func checkGateServing(ctx context.Context) error {
	conn, err := containerd.Dial(paths.GateSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := containerd.SnapshotRoot(ctx, conn); err != nil {
		return fmt.Errorf("the gate does not reach an image service (see journalctl -u %s): %w", paths.GateUnit, err)
	}
	return nil
}
