package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/units"
)

func installCommand() *cli.Command {
	return &cli.Command{
		Name:  "install",
		Usage: "register with containerd, kubelet and logind, and enable the services",
		// A list in --set has commas.
		DisableSliceFlagSeparator: true,
		Flags: append([]cli.Flag{
			&cli.StringSliceFlag{Name: "without", Usage: "leave `JOBS` off: fence, reserve or checkpoint, with commas between"},
			&cli.StringFlag{Name: "mode", Usage: "set the other jobs' `MODE`: audit or enforce"},
			&cli.StringSliceFlag{Name: "set", Usage: "add a `SETTING` of gpuguard's, such as reserve.margin=2%"},
			&cli.StringFlag{Name: "from-handler", Usage: "clone the handler of this `NAME`, and not the default one"},
			&cli.BoolFlag{Name: "reset", Usage: "forget what earlier runs were given for the four flags above"},
			&cli.BoolFlag{Name: "strict", Usage: "fail if a job needs an edit that only you can make"},
			&cli.BoolFlag{Name: "print", Usage: "only print the lines, for a tool that writes the files itself"},
		}, installerFlags()...),
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			wish, err := parseInstallOptions(command)
			if err != nil {
				return err
			}
			if !command.Bool("print") {
				return runInstaller(ctx, command, wish)
			}
			for _, flag := range []string{"restart", "output", "set", "mode"} {
				if command.IsSet(flag) {
					return fmt.Errorf("--print only prints the lines for containerd and kubelet, and so does not go with --%s", flag)
				}
			}
			site, err := findNodeLayout(ctx, command)
			if err != nil {
				return err
			}
			lines, err := install.Print(ctx, site, wish)
			fmt.Fprint(command.Root().Writer, lines)
			return err
		},
	}
}

func uninstallCommand() *cli.Command {
	return &cli.Command{
		Name:         "uninstall",
		Usage:        "take back what install did, once no pod runs under gpuguard",
		Flags:        append(installerFlags(), &cli.BoolFlag{Name: "check", Usage: "change nothing, and fail unless the binaries can be removed"}),
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			return runInstaller(ctx, command, install.Options{Remove: true})
		},
	}
}

func installerFlags() []cli.Flag {
	return []cli.Flag{
		&cli.BoolFlag{Name: "dry-run", Usage: "show the diff, and change nothing"},
		&cli.BoolFlag{Name: "restart", Usage: "restart containerd and kubelet where needed, and roll back if they fail; pods keep running"},
		&cli.StringFlag{Name: "timeout", Value: "2m", Usage: "the `TIME` that each has to come back"},
		&cli.BoolFlag{Name: "offline", Usage: "take it that containerd and kubelet may not run yet, as in an image build or in cloud-init"},
		&cli.StringFlag{Name: "distribution", Usage: "its `NAME`, where that is not recognised: stock, k3s, rke2, k0s, microk8s or eks"},
		&cli.StringFlag{Name: "containerd-address", Usage: "containerd's `SOCKET`"},
		&cli.StringFlag{Name: "containerd-config", Usage: "containerd's main `FILE`"},
		&cli.StringFlag{Name: "containerd-binary", Usage: "the `PROGRAM` that judges the edit"},
		&cli.StringFlag{Name: "kubelet-config", Usage: "the `PATH` of the main file or the drop-in directory of a kubelet that does not run"},
		outputFlag(),
	}
}

func parseInstallOptions(command *cli.Command) (install.Options, error) {
	wish := install.Options{Mode: config.Mode(command.String("mode")), Settings: command.StringSlice("set"), FromHandler: command.String("from-handler"), Reset: command.Bool("reset")}
	if command.IsSet("without") {
		wish.Without = []install.Feature{}
	}
	if !slices.Contains([]config.Mode{"", config.Audit, config.Enforce}, wish.Mode) {
		return wish, fmt.Errorf("--mode: %q is neither audit nor enforce", wish.Mode)
	}
	for name := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(command.StringSlice("without"), " "), ",", " ")) {
		if !slices.Contains(install.Features, install.Feature(name)) {
			return wish, fmt.Errorf("--without: %q is not one of %q", name, install.Features)
		}
		wish.Without = append(wish.Without, install.Feature(name))
	}
	if len(slices.Compact(slices.Sorted(slices.Values(wish.Without)))) == len(install.Features) {
		return wish, errors.New("--without leaves no job; see gpuguard uninstall")
	}
	return wish, nil
}

func findNodeLayout(ctx context.Context, command *cli.Command) (install.NodeLayout, error) {
	distribution, err := install.ParseDistribution(command.String("distribution"))
	if err != nil {
		return install.NodeLayout{}, fmt.Errorf("--distribution: %w", err)
	}
	hints := install.Hints{Distribution: distribution, Offline: command.Bool("offline"), ContainerdSocket: command.String("containerd-address")}
	for flag, path := range map[string]*string{"containerd-config": &hints.ContainerdConfig, "containerd-binary": &hints.ContainerdProgram, "kubelet-config": &hints.KubeletConfig} {
		if command.String(flag) != "" {
			if *path, err = filepath.Abs(command.String(flag)); err != nil {
				return install.NodeLayout{}, err
			}
		}
	}
	return install.FindNodeLayout(ctx, hints)
}

func runInstaller(ctx context.Context, command *cli.Command, wish install.Options) error {
	patience, err := units.ParseDuration(command.String("timeout"))
	readOnly := command.Bool("dry-run") || command.Bool("check")
	switch {
	case err != nil || patience == 0:
		return fmt.Errorf("--timeout: %q is not a duration such as 90s, 2m or 90", command.String("timeout"))
	case command.Bool("offline") && command.Bool("restart"):
		return errors.New("--offline restarts nothing, and so does not go with --restart")
	}
	if err := requireRoot(command); err != nil {
		return err
	}
	if !readOnly {
		lock, err := install.Lock(paths.State)
		if err != nil {
			return err
		}
		defer lock.Close()
	}
	site, err := findNodeLayout(ctx, command)
	if err != nil {
		return err
	}
	plan, err := install.NewPlan(ctx, site, wish)
	switch {
	case err != nil:
		return err
	case command.Bool("check"):
		return plan.CheckRemoved(ctx)
	case !readOnly:
		if err := plan.Apply(ctx, install.ApplyOptions{Restart: command.Bool("restart"), Timeout: patience}); err != nil {
			return err
		}
	}
	if command.Bool("strict") && !plan.AllFeaturesActive() {
		err = errors.New("not every job is in force before the steps above are taken")
	}
	return errors.Join(printResult(command, plan.Report, func(out io.Writer) error { return printInstallReport(out, plan.Report, readOnly) }), err)
}

func printInstallReport(out io.Writer, r install.Report, dryRun bool) error {
	var text strings.Builder
	paint := paletteFor(out)
	for _, file := range r.Files {
		for line := range strings.Lines(file.Diff) {
			text.WriteString(paint.colorize(map[byte]color{'+': green, '-': red}[line[0]], strings.TrimRight(line, "\r\n")) + "\n")
		}
		text.WriteString("\n")
	}
	for _, note := range r.Notes {
		text.WriteString(note + "\n")
	}
	for _, deed := range r.Done {
		text.WriteString("Done: " + deed + "\n")
	}
	for _, step := range r.ToDo {
		text.WriteString(paint.colorize(yellow, "To do:") + " " + step + "\n")
	}
	switch {
	case dryRun:
		text.WriteString("This was a dry run, which neither writes files nor touches services.\n")
	case len(r.Files)+len(r.Done)+len(r.ToDo) == 0:
		text.WriteString("Nothing to change.\n")
	}
	_, err := io.WriteString(out, text.String())
	return err
}
