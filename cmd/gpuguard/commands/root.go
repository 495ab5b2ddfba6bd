// Package commands has the flags and the output of each gpuguard subcommand.
package commands

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/version"
)

// New returns the root command.
func New() *cli.Command {
	return newRoot(nodePaths{
		config:      config.NodeSource(),
		journal:     paths.Journal,
		notices:     paths.Notices,
		shimSockets: paths.ShimSockets,
		gateSocket:  paths.GateSocket,
	})
}

// nodePaths is where the commands find the node's files.
type nodePaths struct {
	config                                    *config.Source
	journal, notices, shimSockets, gateSocket string
}

func newRoot(at nodePaths) *cli.Command {
	root := &cli.Command{
		Name:    "gpuguard",
		Usage:   "make a shared GPU node safe for the jobs on it",
		Version: version.Version,
		Commands: []*cli.Command{
			agentCommand(at), gateCommand(at), statusCommand(at), estimateCommand(at), whyCommand(at), notifyCommand(at), configCommand(at),
			doctorCommand(at), installCommand(), uninstallCommand(), scanCommand(), probeCommand(),
		},
		EnableShellCompletion: true,
		// main reports every error, once.
		ExitErrHandler: func(context.Context, *cli.Command, error) {},
	}
	setUsageErrorHandlers(root)
	return root
}

// setUsageErrorHandlers gives a bad flag or command one line that names it, in place of a page of help.
func setUsageErrorHandlers(command *cli.Command) {
	if command.Action == nil {
		command.Action = func(_ context.Context, command *cli.Command) error {
			if command.Args().Present() {
				return fmt.Errorf("unknown command %q; see %s --help", command.Args().First(), command.FullName())
			}
			return cli.ShowSubcommandHelp(command)
		}
	}
	command.OnUsageError = func(_ context.Context, command *cli.Command, err error, _ bool) error {
		return fmt.Errorf("%w; see %s --help", err, command.FullName())
	}
	for _, sub := range command.Commands {
		setUsageErrorHandlers(sub)
	}
}

func atMostArgs(n int) cli.ArgValidatorFunc {
	return func(_ context.Context, command *cli.Command) error {
		if command.NArg() > n {
			return fmt.Errorf("unexpected argument %q; see %s --help", command.Args().Get(n), command.FullName())
		}
		return nil
	}
}

// requireRoot comes before what would otherwise fail for a reason that names some socket.
func requireRoot(command *cli.Command) error {
	if os.Geteuid() != 0 {
		return fmt.Errorf("%s must be run as root", command.FullName())
	}
	return nil
}

func outputFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "output", Aliases: []string{"o"}, Value: "text", Usage: "`FORMAT`: text or json",
		Validator: func(format string) error {
			if format != "text" && format != "json" {
				return fmt.Errorf("%q is neither text nor json", format)
			}
			return nil
		},
	}
}

// printResult prints value as JSON if that was asked for, and otherwise calls text.
func printResult(command *cli.Command, value any, text func(io.Writer) error) error {
	out := command.Root().Writer
	if command.String("output") != "json" {
		return text(out)
	}
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
