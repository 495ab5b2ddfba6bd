package commands

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/pelletier/go-toml/v2"
	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/config"
)

func configCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:     "config",
		Usage:    "work with the config file",
		Commands: []*cli.Command{configCheckCommand(node)},
	}
}

func configCheckCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "check",
		Usage:        "validate the node's config file, or FILE, and print the effective config",
		ArgsUsage:    "[FILE]",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(1),
		Action: func(_ context.Context, command *cli.Command) error {
			if command.Args().Present() {
				cfg, _, err := config.ReadFile(command.Args().First())
				if err != nil {
					return err
				}
				return printConfig(command, cfg)
			}

			cfg, configErr := node.config.Peek()
			if configErr != nil {
				configErr = fmt.Errorf("%w (the last good config, printed above, stays in effect)", configErr)
			}
			printErr := printConfig(command, cfg)
			return errors.Join(printErr, configErr)
		},
	}
}

func printConfig(command *cli.Command, cfg config.Config) error {
	return printResult(command, cfg, func(out io.Writer) error { return toml.NewEncoder(out).Encode(cfg) })
}
