package api

import (
	"context"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// ClientsMethod asks a running gate who has connected to it.
const ClientsMethod Method[struct{}, Clients] = "Clients"

// Clients are the live processes that have connected since the gate began to serve.
type Clients struct {
	PIDs   []int32       `json:"pids"`
	Uptime time.Duration `json:"uptime"`
}

// reconnectTime is how long kubelet can go without a call, and so without finding a new gate.
const reconnectTime = 25 * time.Second

// Serves reports whether a process is among the clients. While either is new, it may be yet to connect.
func (c Clients) Serves(pid int) (serves, sure bool) {
	serves = slices.Contains(c.PIDs, int32(pid))
	return serves, serves || min(c.Uptime, procfs.Process(pid).Age()) > reconnectTime
}

// WaitServes waits until the gate behind a socket is sure whether a kubelet uses it.
func WaitServes(ctx context.Context, gateSocket string, pid int) (bool, error) {
	for {
		clients, err := ClientsMethod.Call(ctx, gateSocket, struct{}{})
		if serves, sure := clients.Serves(pid); sure || err != nil {
			return serves, err
		}
		if !clock.Sleep(ctx, 250*time.Millisecond) {
			return false, ctx.Err()
		}
	}
}
