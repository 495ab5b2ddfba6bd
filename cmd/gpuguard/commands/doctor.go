package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/doctor"
	"github.com/gpuguard/gpuguard/internal/printable"
)

func doctorCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "doctor",
		Usage:        "check the node's setup, and say how to fix each problem",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			if err := requireRoot(command); err != nil {
				return err
			}
			findings, err := doctor.Run(ctx, node.config)
			if err != nil {
				return err
			}
			printErr := printResult(command, findings, func(out io.Writer) error { return printFindings(out, findings) })
			return errors.Join(printErr, failedChecksError(findings))
		},
	}
}

// failedChecksError returns an error that names the failed checks, or nil if no check failed.
func failedChecksError(findings []doctor.Finding) error {
	var failed []string
	for _, finding := range findings {
		if finding.Status == doctor.Fail {
			failed = append(failed, finding.Check)
		}
	}
	if len(failed) == 0 {
		return nil
	}
	return fmt.Errorf("checks failed: %s", strings.Join(failed, ", "))
}

func printFindings(out io.Writer, findings []doctor.Finding) error {
	nameWidth := 0
	for _, f := range findings {
		nameWidth = max(nameWidth, len(f.Check))
	}

	var text strings.Builder
	colors := paletteFor(out)
	for _, f := range findings {
		status := colors.colorize(findingColor(f.Status), fmt.Sprintf("%-4s", f.Status))
		fmt.Fprintf(&text, "%s  %-*s  %s\n", status, nameWidth, f.Check, printable.String(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(&text, "      %*s  To fix: %s\n", nameWidth, "", f.Fix)
		}
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func findingColor(status doctor.Status) color {
	switch status {
	case doctor.OK:
		return green
	case doctor.Warn:
		return yellow
	case doctor.Fail:
		return red
	default:
		return noColor
	}
}

func probeCommand() *cli.Command {
	return &cli.Command{
		Name:   doctor.ProbeCommand,
		Usage:  "test access to devices from inside a cgroup; the doctor runs this",
		Hidden: true,
		Action: func(_ context.Context, command *cli.Command) error {
			return doctor.Probe(os.Stdin, command.Root().Writer)
		},
	}
}
