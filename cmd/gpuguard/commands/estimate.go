package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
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

	// shortDigestLength is how many characters of a layer's digest the table shows.
	shortDigestLength = 12
)

func estimateCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:      "estimate",
		Usage:     "show how much disk space a pull would need on this node, and whether it fits",
		ArgsUsage: "IMAGE",
		Flags: []cli.Flag{
			&cli.StringFlag{
				Name:  "request",
				Usage: "the ephemeral storage that the pod would request, a `SIZE` such as 50Gi",
			},
			&cli.StringFlag{
				Name:  "username",
				Usage: "the user `NAME` for the registry; the password is read from standard input",
			},
			outputFlag(),
		},
		ArgValidator: atMostArgs(1),
		Action: func(ctx context.Context, command *cli.Command) error {
			request, err := parseEstimateRequest(command)
			if err != nil {
				return err
			}
			if err := requireRoot(command); err != nil {
				return err
			}

			ctx, cancel := context.WithTimeout(ctx, estimateTimeout)
			defer cancel()
			response, _, err := callGate(ctx, node, api.EstimateMethod, request, (*gate.Admission).Estimate)
			if err != nil {
				// The error can contain text from the registry, which must not control the terminal.
				return fmt.Errorf("estimate %q: %s", request.Image, printable.String(err.Error()))
			}
			return printResult(command, response, func(out io.Writer) error { return printEstimate(out, response) })
		},
	}
}

// parseEstimateRequest builds the request from the command line. With --username, it also
// reads the password from standard input.
func parseEstimateRequest(command *cli.Command) (api.EstimateRequest, error) {
	request := api.EstimateRequest{Image: command.Args().First(), Username: command.String("username")}
	if request.Image == "" {
		return request, errors.New("name an image, as in: gpuguard estimate example.com/train:1")
	}
	if _, err := estimate.Normalize(request.Image); err != nil {
		return request, err
	}

	if command.IsSet("request") {
		size, err := units.ParseAmount(command.String("request"))
		isAbsoluteSize := err == nil && size.Percent == 0
		if !isAbsoluteSize {
			return request, fmt.Errorf("--request: %q is not a size such as 50Gi or 50GB", command.String("request"))
		}
		request.Request = size.Absolute
	}

	if request.Username != "" {
		password, err := readPassword(command.Root().Reader)
		if err != nil {
			return request, err
		}
		request.Password = password
	}
	return request, nil
}

func readPassword(in io.Reader) (string, error) {
	password, err := io.ReadAll(io.LimitReader(in, maxPasswordSize+1))
	if err != nil {
		return "", err
	}
	if len(password) > maxPasswordSize {
		return "", fmt.Errorf("the password is over the limit of %d KiB", maxPasswordSize>>10)
	}
	return strings.TrimRight(string(password), "\r\n"), nil
}

// verdictTexts has the last line of the output for each verdict. The response's Shortfall is appended to it.
var verdictTexts = map[api.Verdict]string{
	api.Fits:             "It fits.",
	api.FitsAfterRemoval: "It fits once unused images are removed, which the gate does during the pull.",
	api.MayFit:           "It fits only if the estimate is too high, so the gate would try it: ",
	api.NotNow:           "It does not fit now: ",
	api.Never:            "It does not fit: ",
}

func printEstimate(out io.Writer, response api.EstimateResponse) error {
	table := newTable(out)
	fmt.Fprintf(table, "%s (%s)\n\n", printable.String(response.Image), response.Digest)

	fmt.Fprintln(table, "LAYER\tDOWNLOAD\tUNPACKED\tINODES\tBASIS")
	for _, layer := range response.Layers {
		name := layer.Blob.Encoded()[:shortDigestLength]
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
			fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n",
				name, units.Bytes(layer.Download), units.Bytes(layer.Snapshot.Bytes), layer.Snapshot.Inodes, basis)
		}
	}

	printFilesystems(table, response.Filesystems)
	fmt.Fprintf(table, "\nThe pull needs %s and %s at its peak.\n",
		units.Bytes(response.Need.Bytes), units.Inodes(response.Need.Inodes))
	fmt.Fprintf(table, "%s%s\n", verdictTexts[response.Verdict], printable.String(response.Shortfall))
	return table.Flush()
}
