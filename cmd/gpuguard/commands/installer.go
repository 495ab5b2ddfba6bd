package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/units"
)

// installerFlags returns the flags that install and uninstall share.
func installerFlags() []cli.Flag {
	return []cli.Flag{
		&cli.BoolFlag{Name: "dry-run", Usage: "show the diff, and change nothing"},
		&cli.BoolFlag{
			Name:  "restart",
			Usage: "restart containerd and kubelet where needed, and roll back if they fail; pods keep running",
		},
		&cli.StringFlag{Name: "timeout", Value: "2m", Usage: "the `TIME` to wait for each daemon after its restart"},
		&cli.BoolFlag{
			Name:  "offline",
			Usage: "assume that containerd and kubelet may not be running yet, as in an image build or in cloud-init",
		},
		&cli.StringFlag{
			Name:  "distribution",
			Usage: "the distribution's `NAME`, if it is not detected: stock, k3s, rke2, k0s, microk8s or eks",
		},
		&cli.StringFlag{Name: "containerd-address", Usage: "containerd's `SOCKET`"},
		&cli.StringFlag{Name: "containerd-config", Usage: "containerd's main config `FILE`"},
		&cli.StringFlag{Name: "containerd-binary", Usage: "the containerd `PROGRAM` that validates the edited config"},
		&cli.StringFlag{
			Name:  "kubelet-config",
			Usage: "the `PATH` of kubelet's main config file or drop-in directory, if kubelet is not running",
		},
		outputFlag(),
	}
}

// findNodeLayout locates containerd's and kubelet's files, with the command's flags as hints.
func findNodeLayout(ctx context.Context, command *cli.Command) (install.NodeLayout, error) {
	distribution, err := install.ParseDistribution(command.String("distribution"))
	if err != nil {
		return install.NodeLayout{}, fmt.Errorf("--distribution: %w", err)
	}
	hints := install.Hints{
		Distribution:     distribution,
		Offline:          command.Bool("offline"),
		ContainerdSocket: command.String("containerd-address"),
	}
	hints.ContainerdConfig, err = absolutePathFlag(command, "containerd-config")
	if err != nil {
		return install.NodeLayout{}, err
	}
	hints.ContainerdProgram, err = absolutePathFlag(command, "containerd-binary")
	if err != nil {
		return install.NodeLayout{}, err
	}
	hints.KubeletConfig, err = absolutePathFlag(command, "kubelet-config")
	if err != nil {
		return install.NodeLayout{}, err
	}
	return install.FindNodeLayout(ctx, hints)
}

// absolutePathFlag returns the value of a flag as an absolute path, or "" if the flag is empty.
func absolutePathFlag(command *cli.Command, flag string) (string, error) {
	path := command.String(flag)
	if path == "" {
		return "", nil
	}
	return filepath.Abs(path)
}

// runInstaller plans the changes for install or uninstall, and applies them unless
// --dry-run or --check is set.
func runInstaller(ctx context.Context, command *cli.Command, options install.Options) error {
	timeout, err := units.ParseDuration(command.String("timeout"))
	isValidTimeout := err == nil && timeout != 0
	if !isValidTimeout {
		return fmt.Errorf("--timeout: %q is not a duration such as 90s, 2m or 90", command.String("timeout"))
	}
	if command.Bool("offline") && command.Bool("restart") {
		return errors.New("--offline restarts nothing, so it cannot be used with --restart")
	}
	if err := requireRoot(command); err != nil {
		return err
	}

	readOnly := command.Bool("dry-run") || command.Bool("check")
	if !readOnly {
		// This flock keeps a second install or uninstall from editing the same files: the second
		// command fails and does not wait. The lock is taken before any other lock, and is held
		// until the command ends, including while containerd and kubelet restart.
		lock, err := install.Lock(paths.State)
		if err != nil {
			return err
		}
		defer lock.Close()
	}

	layout, err := findNodeLayout(ctx, command)
	if err != nil {
		return err
	}
	plan, err := install.NewPlan(ctx, layout, options)
	if err != nil {
		return err
	}
	if command.Bool("check") {
		return plan.CheckRemoved(ctx)
	}
	if !readOnly {
		applyOptions := install.ApplyOptions{Restart: command.Bool("restart"), Timeout: timeout}
		if err := plan.Apply(ctx, applyOptions); err != nil {
			return err
		}
	}

	var strictErr error
	if command.Bool("strict") && !plan.AllFeaturesActive() {
		strictErr = errors.New("not every feature is active until you take the steps above")
	}
	printErr := printResult(command, plan.Report, func(out io.Writer) error {
		return printInstallReport(out, plan.Report, readOnly)
	})
	return errors.Join(printErr, strictErr)
}

func printInstallReport(out io.Writer, report install.Report, dryRun bool) error {
	var text strings.Builder
	colors := paletteFor(out)
	for _, file := range report.Files {
		for line := range strings.Lines(file.Diff) {
			text.WriteString(colors.colorize(diffLineColor(line), strings.TrimRight(line, "\r\n")) + "\n")
		}
		text.WriteString("\n")
	}
	for _, note := range report.Notes {
		text.WriteString(note + "\n")
	}
	for _, step := range report.Done {
		text.WriteString("Done: " + step + "\n")
	}
	for _, step := range report.ToDo {
		text.WriteString(colors.colorize(yellow, "To do:") + " " + step + "\n")
	}
	switch {
	case dryRun:
		text.WriteString("This was a dry run, which neither writes files nor touches services.\n")
	case len(report.Files) == 0 && len(report.Done) == 0 && len(report.ToDo) == 0:
		text.WriteString("Nothing to change.\n")
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func diffLineColor(line string) color {
	switch {
	case strings.HasPrefix(line, "+"):
		return green
	case strings.HasPrefix(line, "-"):
		return red
	default:
		return noColor
	}
}
