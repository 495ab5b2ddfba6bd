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

func doctorCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "doctor",
		Usage:        "check the whole set-up, and say how to mend each fault",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			if err := requireRoot(command); err != nil {
				return err
			}
			findings, err := doctor.Run(ctx, at.config)
			if err != nil {
				return err
			}
			var failed []string
			for _, finding := range findings {
				if finding.Status == doctor.Fail {
					failed = append(failed, finding.Check)
				}
			}
			if len(failed) > 0 {
				err = fmt.Errorf("checks failed: %s", strings.Join(failed, ", "))
			}
			return errors.Join(printResult(command, findings, func(out io.Writer) error { return printFindings(out, findings) }), err)
		},
	}
}

func printFindings(out io.Writer, findings []doctor.Finding) error {
	var text strings.Builder
	paint, width := paletteFor(out), 0
	for _, f := range findings {
		width = max(width, len(f.Check))
	}
	for _, f := range findings {
		shade := map[doctor.Status]color{doctor.OK: green, doctor.Warn: yellow, doctor.Fail: red}[f.Status]
		fmt.Fprintf(&text, "%s  %-*s  %s\n", paint.colorize(shade, fmt.Sprintf("%-4s", f.Status)), width, f.Check, printable.String(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(&text, "      %*s  To mend: %s\n", width, "", f.Fix)
		}
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func probeCommand() *cli.Command {
	return &cli.Command{
		Name:   doctor.ProbeCommand,
		Usage:  "try devices from within a cgroup; the doctor runs this",
		Hidden: true,
		Action: func(_ context.Context, command *cli.Command) error {
			return doctor.Probe(os.Stdin, command.Root().Writer)
		},
	}
}
