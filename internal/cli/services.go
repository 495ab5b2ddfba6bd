package cli

import (
	"context"
	"errors"
	"sync"

	"github.com/containerd/log"
	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/agent"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/storage/gate"
	"github.com/gpuguard/gpuguard/storage/imagestore"
)

func agentCommand(at places) *cli.Command {
	return serviceCommand(at, "agent", "run the service that connects the shims with Kubernetes", func(ctx context.Context) error {
		return agent.Run(ctx, at.settings)
	})
}

func gateCommand(at places) *cli.Command {
	return serviceCommand(at, "gate", "run kubelet's image service, which reserves space for each pull", func(ctx context.Context) error {
		return runGate(ctx, at)
	})
}

func serviceCommand(at places, name, usage string, run func(context.Context) error) *cli.Command {
	return &cli.Command{
		Name:   name,
		Usage:  usage,
		Before: atMostArgs(0),
		Action: func(ctx context.Context, _ *cli.Command) error {
			// Peek, so that a bad file is reported in the format in force.
			settings, _ := at.settings.Peek()
			if err := errors.Join(log.SetLevel(settings.Log.Level), log.SetFormat(log.OutputFormat(settings.Log.Format))); err != nil {
				return err
			}
			return run(ctx)
		},
	}
}

func runGate(ctx context.Context, at places) error {
	containerd, err := imagestore.Dial(at.settings.Current(ctx).Containerd.Address)
	if err != nil {
		return err
	}
	defer containerd.Close()
	listener, err := socket.Listen(ctx, paths.GateSocket)
	if err != nil {
		return err
	}
	records := &journal.Queue{Journal: journal.Journal(at.journal)}
	var warnOnce sync.Once
	admission := &gate.Admission{
		Containerd: containerd,
		Settings:   at.settings.Current,
		Record:     records.Add,
		Facts: func(ctx context.Context, settings config.Config) node.Facts {
			found, err := kubelet.Discover(settings.Kubelet)
			if err != nil && settings.Reserve.Floor == nil {
				warnOnce.Do(func() {
					log.G(ctx).WithError(err).Warn("assuming upstream's eviction thresholds; set reserve.floor if they differ")
				})
			}
			return found.Facts
		},
	}
	server := gate.NewServer(containerd, admission.Admit)
	// A pull can take an hour, and kubelet has no image service until the next
	// gate is up. It tries a cancelled pull again.
	context.AfterFunc(ctx, server.Stop)
	log.G(ctx).WithField("socket", paths.GateSocket).Info("the gate is serving")
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return records.Flush(context.WithoutCancel(ctx))
}
