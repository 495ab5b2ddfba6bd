package commands

import (
	"context"

	"github.com/containerd/log"
	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/cmd/gpuguard/imageservice"
	"github.com/gpuguard/gpuguard/internal/config"
)

func agentCommand(node nodePaths) *cli.Command {
	return serviceCommand(node, "agent", "run the service that connects the shims with Kubernetes", agent.Run)
}

func gateCommand(node nodePaths) *cli.Command {
	const usage = "run kubelet's image service, which reserves space for each pull"
	return serviceCommand(node, "gate", usage, imageservice.Run)
}

// serviceCommand returns a command that sets up logging and then runs a node service.
func serviceCommand(node nodePaths, name, usage string, run func(context.Context, *config.Source) error) *cli.Command {
	return &cli.Command{
		Name:         name,
		Usage:        usage,
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, _ *cli.Command) error {
			// Peek logs nothing. The service logs a bad config file later, when the log format is set.
			cfg, _ := node.config.Peek()
			if err := log.SetLevel(cfg.Log.Level); err != nil {
				return err
			}
			if err := log.SetFormat(log.OutputFormat(cfg.Log.Format)); err != nil {
				return err
			}
			return run(ctx, node.config)
		},
	}
}
