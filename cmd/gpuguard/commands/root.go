// Package commands defines the flags and the output of each gpuguard subcommand.
package commands

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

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

// nodePaths has the locations of the files and sockets that the commands use.
// Tests point them at a temporary directory.
type nodePaths struct {
	config      *config.Source
	journal     string
	notices     string
	shimSockets string
	gateSocket  string
}

func newRoot(node nodePaths) *cli.Command {
	root := &cli.Command{
		Name:    "gpuguard",
		Usage:   "make a shared GPU node safe for the workloads on it",
		Version: version.Version,
		Commands: []*cli.Command{
			agentCommand(node),
			gateCommand(node),
			statusCommand(node),
			estimateCommand(node),
			whyCommand(node),
			notifyCommand(node),
			checkpointCommand(node),
			configCommand(node),
			doctorCommand(node),
			installCommand(),
			uninstallCommand(),
			scanCommand(),
			probeCommand(),
		},
		EnableShellCompletion: true,
		// main prints every error, so the cli package must not print it too.
		ExitErrHandler: func(context.Context, *cli.Command, error) {},
	}
	setUsageErrorHandlers(root)
	return root
}

// setUsageErrorHandlers makes command and its subcommands report a bad flag or an unknown
// subcommand with a one-line error that names it, instead of a page of help.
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

// requireRoot returns an error unless the user is root. Without this check, the command
// would fail later with a less clear error about a socket that it cannot open.
func requireRoot(command *cli.Command) error {
	if os.Geteuid() != 0 {
		return fmt.Errorf("%s must be run as root", command.FullName())
	}
	return nil
}

func outputFlag() cli.Flag {
	return &cli.StringFlag{
		Name:    "output",
		Aliases: []string{"o"},
		Value:   "text",
		Usage:   "`FORMAT`: text or json",
		Validator: func(format string) error {
			if format != "text" && format != "json" {
				return fmt.Errorf("%q is neither text nor json", format)
			}
			return nil
		},
	}
}

// printResult prints value as JSON if --output is json, and otherwise calls printText.
func printResult(command *cli.Command, value any, printText func(io.Writer) error) error {
	out := command.Root().Writer
	if command.String("output") != "json" {
		return printText(out)
	}
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// newTable returns a writer that aligns tab-separated columns. The caller must flush it.
func newTable(out io.Writer) *tabwriter.Writer {
	const columnPadding = 2
	return tabwriter.NewWriter(out, 0, 0, columnPadding, ' ', 0)
}
