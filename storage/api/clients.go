package api

import (
	"context"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// ClientsMethod returns the processes that have connected to the gate.
const ClientsMethod Method[struct{}, Clients] = "Clients"

// Clients lists the running processes that have connected to the gate since it started to serve.
type Clients struct {
	PIDs []int32 `json:"pids"`
	// Uptime is the time since the gate started to serve.
	Uptime time.Duration `json:"uptime"`
}

const (
	// reconnectTime is the longest time between two calls from kubelet. Kubelet connects to a newly started
	// gate only when it makes its next call.
	reconnectTime = 25 * time.Second
	// clientsPollInterval is the time between two calls in [WaitServes].
	clientsPollInterval = 250 * time.Millisecond
)

// Serves reports whether a process is a client of the gate. A negative result is not certain if the gate or
// the process has started recently, because the process may not have connected yet.
func (c Clients) Serves(pid int) (serves, certain bool) {
	if slices.Contains(c.PIDs, int32(pid)) {
		return true, true
	}
	bothRunningFor := min(c.Uptime, procfs.Process(pid).Age())
	return false, bothRunningFor > reconnectTime
}

// WaitServes reports whether the kubelet with the given PID is a client of the gate. It polls the gate
// until the result is certain.
func WaitServes(ctx context.Context, gateSocket string, pid int) (bool, error) {
	for {
		clients, err := ClientsMethod.Call(ctx, gateSocket, struct{}{})
		if err != nil {
			return false, err
		}
		if serves, certain := clients.Serves(pid); certain {
			return serves, nil
		}
		if !clock.Sleep(ctx, clientsPollInterval) {
			return false, ctx.Err()
		}
	}
}
