package commands

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/nvidia/usage"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/gate"
)

const statusTimeout = 15 * time.Second

// statusResult is the JSON output of status.
type statusResult struct {
	Fence      fenceStatus      `json:"fence"`
	Reserve    reserveStatus    `json:"reserve"`
	Checkpoint checkpointStatus `json:"checkpoint"`
}

type fenceStatus struct {
	Mode   config.Mode `json:"mode"`
	Driver string      `json:"driver,omitempty"`
	GPUs   []usage.GPU `json:"gpus"`
	// Error is why GPUs or their owners may be missing.
	Error string `json:"fault,omitempty"`
}

type checkpointStatus struct {
	Mode    config.Mode     `json:"mode"`
	Notices []notice.Notice `json:"notices"`
}

func statusCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "status",
		Usage:        "show the GPUs and their owners, the disk budget, the pulls in flight and the notices",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			if err := requireRoot(command); err != nil {
				return err
			}
			result, err := readStatus(ctx, at)
			if err != nil {
				return fmt.Errorf("%w; see gpuguard doctor", err)
			}
			return printResult(command, result, result.print)
		},
	}
}

func readStatus(ctx context.Context, at nodePaths) (result statusResult, err error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	settings, _ := at.config.Peek()
	var surveying sync.WaitGroup
	surveying.Go(func() { result.Fence = readFenceStatus(ctx, settings) })
	result.Reserve.Status, result.Reserve.GateRunning, err = callGate(ctx, at, api.StatusMethod, struct{}{}, func(a *gate.Admission, ctx context.Context, _ struct{}) (api.Status, error) {
		return a.Status(ctx)
	})
	// A notice that cannot be read reaches no job either.
	notices, _ := notice.Store(at.notices).ListActive(time.Now())
	result.Checkpoint = checkpointStatus{settings.Checkpoint.Mode, append([]notice.Notice{}, notices...)}
	surveying.Wait()
	return result, err
}

func readFenceStatus(ctx context.Context, settings config.Config) fenceStatus {
	var use usage.Snapshot
	conn, err := containerd.Dial(settings.Containerd.Address)
	if err == nil {
		defer conn.Close()
		use, err = usage.Read(ctx, conn, settings)
	}
	status := fenceStatus{Mode: settings.Fence.Mode, Driver: use.Scan.DriverVersion, GPUs: use.GPUs()}
	if err := cmp.Or(err, use.Err()); err != nil {
		status.Error = err.Error()
	}
	return status
}

func (s statusResult) print(out io.Writer) error {
	table, paint := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), paletteFor(out)
	s.Fence.print(table, paint)
	fmt.Fprintln(table)
	s.Reserve.print(table, paint)
	fmt.Fprintln(table)
	s.Checkpoint.print(table, paint, time.Now())
	return table.Flush()
}

func (p palette) mode(mode config.Mode) string {
	return p.colorize(map[config.Mode]color{config.Enforce: green, config.Audit: yellow}[mode], string(mode))
}

func (s fenceStatus) print(table io.Writer, paint palette) {
	if s.Error != "" {
		defer fmt.Fprintln(table, paint.colorize(red, "This is incomplete: "+printable.String(s.Error)))
	}
	if len(s.GPUs) == 0 {
		fmt.Fprintf(table, "Fence: %s, with no GPU\n", paint.mode(s.Mode))
		return
	}
	fmt.Fprintf(table, "Fence: %s, with driver %s\n\nDEVICE\tUUID\tPOD\n", paint.mode(s.Mode), printable.String(cmp.Or(s.Driver, "of unknown version")))
	for _, gpu := range s.GPUs {
		var owners []string
		for _, pod := range gpu.Pods {
			owner := printable.String(pod.String())
			if !pod.Guarded && pod.Privileged {
				owner += paint.colorize(red, " (privileged, outside the RuntimeClass)")
			} else if !pod.Guarded {
				owner += " (outside the RuntimeClass)"
			}
			owners = append(owners, owner)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", gpu.Device, printable.String(cmp.Or(gpu.UUID, "?")), cmp.Or(strings.Join(owners, ", "), "-"))
	}
}

func (s checkpointStatus) print(table io.Writer, paint palette, now time.Time) {
	if len(s.Notices) == 0 {
		fmt.Fprintf(table, "Checkpoint: %s, with no notice\n", paint.mode(s.Mode))
		return
	}
	fmt.Fprintf(table, "Checkpoint: %s\n\nNOTICE\tDEADLINE\tREASON\n", paint.mode(s.Mode))
	for _, n := range s.Notices {
		deadline, shade := "none", yellow
		if left := n.Deadline.Sub(now).Round(time.Second); !n.IsWarning() && left < 0 {
			deadline, shade = (-left).String()+" ago", red
		} else if !n.IsWarning() {
			deadline, shade = "in "+left.String(), red
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", printable.String(n.Source), deadline, paint.colorize(shade, printable.String(n.Reason)))
	}
}
