package commands

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install"
	"github.com/gpuguard/gpuguard/internal/config"
)

func installCommand() *cli.Command {
	flags := []cli.Flag{
		&cli.StringSliceFlag{
			Name:  "without",
			Usage: "disable these `FEATURES`: fence, reserve or checkpoint, separated by commas",
		},
		&cli.StringFlag{Name: "mode", Usage: "set the `MODE` of the other features: audit or enforce"},
		&cli.StringSliceFlag{Name: "set", Usage: "add a gpuguard `SETTING`, such as reserve.margin=2%"},
		&cli.StringFlag{Name: "from-handler", Usage: "clone the handler with this `NAME` instead of the default handler"},
		&cli.BoolFlag{Name: "reset", Usage: "discard the values that earlier runs saved for the four flags above"},
		&cli.BoolFlag{Name: "strict", Usage: "fail if a feature needs an edit that only you can make"},
		&cli.BoolFlag{Name: "print", Usage: "only print the config lines, for a tool that writes the files itself"},
	}
	return &cli.Command{
		Name:  "install",
		Usage: "register with containerd, kubelet and logind, and enable the services",
		// The value of --set can be a list that contains commas, so it must not be split at them.
		DisableSliceFlagSeparator: true,
		Flags:                     append(flags, installerFlags()...),
		ArgValidator:              atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			options, err := parseInstallOptions(command)
			if err != nil {
				return err
			}
			if command.Bool("print") {
				return printConfigLines(ctx, command, options)
			}
			return runInstaller(ctx, command, options)
		},
	}
}

func uninstallCommand() *cli.Command {
	checkFlag := &cli.BoolFlag{Name: "check", Usage: "change nothing, and fail unless the binaries can be removed"}
	return &cli.Command{
		Name:         "uninstall",
		Usage:        "undo the changes that install made, once no pod runs under gpuguard",
		Flags:        append(installerFlags(), checkFlag),
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			return runInstaller(ctx, command, install.Options{Remove: true})
		},
	}
}

func parseInstallOptions(command *cli.Command) (install.Options, error) {
	options := install.Options{
		Mode:        config.Mode(command.String("mode")),
		Settings:    command.StringSlice("set"),
		FromHandler: command.String("from-handler"),
		Reset:       command.Bool("reset"),
	}
	if !slices.Contains([]config.Mode{"", config.Audit, config.Enforce}, options.Mode) {
		return options, fmt.Errorf("--mode: %q is neither audit nor enforce", options.Mode)
	}

	if command.IsSet("without") {
		// An empty list enables every feature, whereas nil keeps the list from the last run.
		options.Without = []install.Feature{}
	}
	names := strings.Join(command.StringSlice("without"), ",")
	for name := range strings.FieldsSeq(strings.ReplaceAll(names, ",", " ")) {
		if !slices.Contains(install.Features, install.Feature(name)) {
			return options, fmt.Errorf("--without: %q is not one of %q", name, install.Features)
		}
		options.Without = append(options.Without, install.Feature(name))
	}
	distinctDisabled := slices.Compact(slices.Sorted(slices.Values(options.Without)))
	if len(distinctDisabled) == len(install.Features) {
		return options, errors.New("--without leaves no feature enabled; see gpuguard uninstall")
	}
	return options, nil
}

// printConfigLines implements install --print, which prints the lines for containerd's and
// kubelet's config files and changes nothing.
func printConfigLines(ctx context.Context, command *cli.Command, options install.Options) error {
	for _, flag := range []string{"restart", "output", "set", "mode"} {
		if command.IsSet(flag) {
			return fmt.Errorf("--print only prints the lines for containerd and kubelet, so it cannot be used with --%s", flag)
		}
	}
	layout, err := findNodeLayout(ctx, command)
	if err != nil {
		return err
	}
	lines, err := install.Print(ctx, layout, options)
	fmt.Fprint(command.Root().Writer, lines)
	return err
}
