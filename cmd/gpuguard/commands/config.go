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

func configCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:  "config",
		Usage: "work with the settings file",
		Commands: []*cli.Command{{
			Name:         "check",
			Usage:        "validate the node's settings, or a file, and print the settings in force",
			ArgsUsage:    "[FILE]",
			Flags:        []cli.Flag{outputFlag()},
			ArgValidator: atMostArgs(1),
			Action: func(_ context.Context, command *cli.Command) error {
				if command.Args().Present() {
					settings, _, err := config.ReadFile(command.Args().First())
					if err != nil {
						return err
					}
					return printConfig(command, settings)
				}
				settings, fault := at.config.Peek()
				if fault != nil {
					fault = fmt.Errorf("%w (the last good settings, printed above, stay in force)", fault)
				}
				return errors.Join(printConfig(command, settings), fault)
			},
		}},
	}
}

func printConfig(command *cli.Command, settings config.Config) error {
	return printResult(command, settings, func(out io.Writer) error { return toml.NewEncoder(out).Encode(settings) })
}
