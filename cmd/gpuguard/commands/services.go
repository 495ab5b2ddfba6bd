package commands

import (
	"context"
	"errors"

	"github.com/containerd/log"
	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/cmd/gpuguard/imageservice"
)

func agentCommand(at nodePaths) *cli.Command {
	return serviceCommand(at, "agent", "run the service that connects the shims with Kubernetes", func(ctx context.Context) error {
		return agent.Run(ctx, at.config)
	})
}

func gateCommand(at nodePaths) *cli.Command {
	return serviceCommand(at, "gate", "run kubelet's image service, which reserves space for each pull", func(ctx context.Context) error {
		return imageservice.Run(ctx, at.config)
	})
}

func serviceCommand(at nodePaths, name, usage string, run func(context.Context) error) *cli.Command {
	return &cli.Command{
		Name:         name,
		Usage:        usage,
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, _ *cli.Command) error {
			// Peek, so that a bad file is reported in the format in force.
			settings, _ := at.config.Peek()
			if err := errors.Join(log.SetLevel(settings.Log.Level), log.SetFormat(log.OutputFormat(settings.Log.Format))); err != nil {
				return err
			}
			return run(ctx)
		},
	}
}
