package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	pollInterval = 250 * time.Millisecond
	// callTimeout limits one call to a daemon.
	callTimeout = 10 * time.Second
	// gateTimeout is long enough for kubelet to connect to a gate that has just started.
	gateTimeout = 40 * time.Second
)

// errStaleConfig marks a daemon that is known to run with a config that differs from its files.
var errStaleConfig = errors.New("its running config differs from its files")

// waitFor calls check until it returns nil. After the timeout, it returns the last error from check.
func waitFor(ctx context.Context, timeout time.Duration, check func(context.Context) error) error {
	var lastErr error
	err := wait.PollUntilContextTimeout(ctx, pollInterval, timeout, true, func(ctx context.Context) (bool, error) {
		err := check(ctx)
		// A check that the timeout interrupts says less than the check before it.
		if lastErr == nil || ctx.Err() == nil {
			lastErr = err
		}
		return err == nil, nil
	})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("after %s: %w", timeout, lastErr)
	}
	return err
}

// checkConfigActive returns nil if a running daemon has the planned config, and [errStaleConfig] if it
// has another config. Any other error means that the daemon could not be queried.
func (p *Plan) checkConfigActive(ctx context.Context, daemon Part, justStarted bool) error {
	if daemon == PartKubelet {
		return p.checkKubeletConfigActive(ctx, justStarted)
	}
	return p.checkContainerdConfigActive(ctx)
}

// checkContainerdConfigActive verifies that the running containerd has the planned handler.
// If the plan has no handler, containerd must not have one either.
func (p *Plan) checkContainerdConfigActive(ctx context.Context) error {
	handlers, err := queryHandlers(ctx, p.layout.Containerd.Socket)
	if err != nil {
		return err
	}
	active := handlers.ByName[containerd.HandlerName]
	switch {
	case p.handler == nil && active.IsGuarded():
		return fmt.Errorf("containerd still has the handler: %w", errStaleConfig)
	case p.handler != nil && !active.Matches(*p.handler):
		return fmt.Errorf("containerd does not have the handler: %w", errStaleConfig)
	}
	return nil
}

// checkKubeletConfigActive verifies that the running kubelet uses the gate if the plan says so, and
// does not use it otherwise.
//
// Kubelet connects to its image service during startup. So if justStarted is set, the gate's current
// list of clients is final, and the check does not wait for kubelet to connect.
func (p *Plan) checkKubeletConfigActive(ctx context.Context, justStarted bool) error {
	running, err := kubelet.Find(ctx)
	if running.Startup.Process == 0 {
		return err
	}
	pid := int(running.Startup.Process)

	ctx, cancel := context.WithTimeout(ctx, gateTimeout)
	defer cancel()
	clients, err := api.ClientsMethod.Call(ctx, paths.GateSocket, struct{}{})
	usesGate, certain := clients.Serves(pid)
	if err == nil && !certain && !justStarted {
		usesGate, err = api.WaitServes(ctx, paths.GateSocket, pid)
	}

	if p.gateConfigured {
		if err != nil {
			return err
		}
		if !usesGate {
			return fmt.Errorf("kubelet does not use the gate: %w", errStaleConfig)
		}
		return nil
	}

	// Kubelet should not use the gate, so it is fine if no gate is running.
	if err != nil && !errors.Is(err, api.ErrNoGate) {
		return err
	}
	if usesGate || socket.IsGate(running.Startup.ImageEndpoint) {
		return fmt.Errorf("kubelet still uses the gate: %w", errStaleConfig)
	}
	return nil
}

// checkResponding returns nil if all the given daemons respond, whatever their config is.
func (p *Plan) checkResponding(ctx context.Context, daemons []Part) error {
	var containerdErr, kubeletErr error
	if slices.Contains(daemons, PartContainerd) {
		_, containerdErr = queryHandlers(ctx, p.layout.Containerd.Socket)
	}
	if slices.Contains(daemons, PartKubelet) {
		kubeletErr = checkKubeletResponding(ctx, p.layout.KubeletRoot)
	}
	return cmp.Or(containerdErr, kubeletErr)
}

// queryHandlers returns the runtime handlers of the running containerd, as CRI reports them.
func queryHandlers(ctx context.Context, address string) (containerd.Handlers, error) {
	conn, err := containerd.Dial(address)
	if err != nil {
		return containerd.Handlers{}, err
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	handlers, err := containerd.ListHandlers(ctx, conn)
	if err != nil {
		return handlers, fmt.Errorf("containerd's CRI does not answer: %w", err)
	}
	return handlers, nil
}

// checkKubeletResponding returns nil if kubelet serves the PodResources API, which shows that it has
// finished starting.
func checkKubeletResponding(ctx context.Context, kubeletRoot string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := podresources.List(ctx, kubeletRoot); err != nil {
		return fmt.Errorf("kubelet does not answer: %w", err)
	}
	return nil
}

// checkGateServing calls ImageFsInfo through the gate. Kubelet cannot start unless that call succeeds.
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
