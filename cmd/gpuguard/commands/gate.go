package commands

import (
	"context"
	"errors"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/imageservice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/gate"
)

// callGate calls a method of the gate. If the gate is not running, callGate computes the reply in this
// process instead, by calling fallback on an Admission of its own, and gateRunning is false.
func callGate[Request, Reply any](
	ctx context.Context,
	node nodePaths,
	method api.Method[Request, Reply],
	request Request,
	fallback func(*gate.Admission, context.Context, Request) (Reply, error),
) (reply Reply, gateRunning bool, err error) {
	reply, err = method.Call(ctx, node.gateSocket, request)
	if !errors.Is(err, api.ErrNoGate) {
		return reply, true, err
	}

	cfg, _ := node.config.Peek()
	conn, err := containerd.Dial(cfg.Containerd.Address)
	if err != nil {
		return reply, false, err
	}
	defer conn.Close()
	// Keep the gate's ordinary log lines out of the command's output.
	if err := log.SetLevel("error"); err != nil {
		return reply, false, err
	}
	admission := imageservice.NewAdmission(ctx, conn, func(context.Context) config.Config { return cfg })
	reply, err = fallback(admission, ctx, request)
	return reply, false, err
}
