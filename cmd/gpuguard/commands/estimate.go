package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/gate"
)

const (
	estimateTimeout = time.Minute
	maxPasswordSize = 64 << 10
)

func estimateCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:      "estimate",
		Usage:     "show what a pull would cost on this node, and whether it fits",
		ArgsUsage: "IMAGE",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "request", Usage: "the ephemeral storage that the pod would request, a `SIZE` such as 50Gi"},
			&cli.StringFlag{Name: "username", Usage: "the `NAME` to give the registry, with the password on standard input"},
			outputFlag(),
		},
		ArgValidator: atMostArgs(1),
		Action: func(ctx context.Context, command *cli.Command) error {
			query, err := parseEstimateRequest(command)
			if err != nil {
				return err
			}
			if err := requireRoot(command); err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(ctx, estimateTimeout)
			defer cancel()
			quote, _, err := callGate(ctx, at, api.EstimateMethod, query, (*gate.Admission).Estimate)
			if err != nil {
				// The registry has a say in this text.
				return fmt.Errorf("estimate %q: %s", query.Image, printable.String(err.Error()))
			}
			return printResult(command, quote, func(out io.Writer) error { return printEstimate(out, quote) })
		},
	}
}

func parseEstimateRequest(command *cli.Command) (api.EstimateRequest, error) {
	query := api.EstimateRequest{Image: command.Args().First(), Username: command.String("username")}
	if query.Image == "" {
		return query, errors.New("name an image, as in: gpuguard estimate example.com/train:1")
	}
	if _, err := estimate.Normalize(query.Image); err != nil {
		return query, err
	}
	if command.IsSet("request") {
		request, err := units.ParseAmount(command.String("request"))
		if err != nil || request.Percent != 0 {
			return query, fmt.Errorf("--request: %q is not a size such as 50Gi or 50GB", command.String("request"))
		}
		query.Request = request.Absolute
	}
	if query.Username == "" {
		return query, nil
	}
	password, err := io.ReadAll(io.LimitReader(command.Root().Reader, maxPasswordSize+1))
	if err == nil && len(password) > maxPasswordSize {
		err = fmt.Errorf("the password is over the limit of %d KiB", maxPasswordSize>>10)
	}
	query.Password = strings.TrimRight(string(password), "\r\n")
	return query, err
}

var verdictTexts = map[api.Verdict]string{
	api.Fits:             "It fits.",
	api.FitsAfterRemoval: "It fits once unused images are removed, which the gate does as it arrives.",
	api.MayFit:           "It fits only if the estimate is too high, so the gate would try it: ",
	api.NotNow:           "It does not fit now: ",
	api.Never:            "It does not fit: ",
}

func printEstimate(out io.Writer, quote api.EstimateResponse) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s (%s)\n\nLAYER\tDOWNLOAD\tUNPACKED\tINODES\tBASIS\n", printable.String(quote.Image), quote.Digest)
	for _, layer := range quote.Layers {
		name := layer.Blob.Encoded()[:12]
		switch {
		case layer.Present:
			fmt.Fprintf(table, "%s\t-\t-\t-\ton the node\n", name)
		case layer.Lazy:
			fmt.Fprintf(table, "%s\t-\t-\t-\tloaded lazily\n", name)
		default:
			basis := layer.Basis
			if layer.Assumed {
				basis = "assumed: the registry served no samples"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n", name, units.Bytes(layer.Download), units.Bytes(layer.Snapshot.Bytes), layer.Snapshot.Inodes, basis)
		}
	}
	printFilesystems(table, quote.Filesystems)
	fmt.Fprintf(table, "\nThe pull needs %s and %s at its peak.\n%s%s\n",
		units.Bytes(quote.Need.Bytes), units.Inodes(quote.Need.Inodes), verdictTexts[quote.Verdict], printable.String(quote.Shortfall))
	return table.Flush()
}
