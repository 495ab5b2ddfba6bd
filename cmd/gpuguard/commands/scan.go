package commands

import (
	"cmp"
	"context"
	"encoding/json"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/agent"
	"github.com/gpuguard/gpuguard/nvidia/nvml"
)

func scanCommand() *cli.Command {
	return &cli.Command{
		Name:         agent.ScanCommand,
		Usage:        "print the GPU details that NVML reports; the agent runs this",
		ArgsUsage:    "DRIVER-ROOT",
		Hidden:       true,
		ArgValidator: atMostArgs(1),
		Action: func(_ context.Context, command *cli.Command) error {
			report, err := nvml.Scan(cmp.Or(command.Args().First(), "/"))
			if err != nil {
				return err
			}
			return json.NewEncoder(command.Root().Writer).Encode(report)
		},
	}
}
