package commands

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/nvidia/usage"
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
	// Error, if set, is the reason why some GPUs or their pods may be missing from GPUs.
	Error string `json:"fault,omitempty"`
}

type checkpointStatus struct {
	Mode    config.Mode     `json:"mode"`
	Notices []notice.Notice `json:"notices"`
}

func statusCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "status",
		Usage:        "show the GPUs and their owners, the disk budget, the pulls in progress and the notices",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			if err := requireRoot(command); err != nil {
				return err
			}
			result, err := readStatus(ctx, node)
			if err != nil {
				return fmt.Errorf("%w; see gpuguard doctor", err)
			}
			return printResult(command, result, result.print)
		},
	}
}

// readStatus reads the status of the three features. Only Reserve can make it return an error.
func readStatus(ctx context.Context, node nodePaths) (result statusResult, err error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	cfg, _ := node.config.Peek()

	var wg sync.WaitGroup
	wg.Go(func() { result.Fence = readFenceStatus(ctx, cfg) })

	result.Reserve, err = readReserveStatus(ctx, node)

	// The error is ignored because a notice that cannot be read does not reach any workload either.
	notices, _ := notice.Store(node.notices).ListActive(time.Now())
	result.Checkpoint = checkpointStatus{
		Mode:    cfg.Checkpoint.Mode,
		Notices: append([]notice.Notice{}, notices...), // Never nil, so that the JSON has [] and not null.
	}

	wg.Wait()
	return result, err
}

func readFenceStatus(ctx context.Context, cfg config.Config) fenceStatus {
	var snapshot usage.Snapshot
	conn, err := containerd.Dial(cfg.Containerd.Address)
	if err == nil {
		defer conn.Close()
		snapshot, err = usage.Read(ctx, conn, cfg)
	}
	if err == nil {
		err = snapshot.Err()
	}

	status := fenceStatus{Mode: cfg.Fence.Mode, Driver: snapshot.Scan.DriverVersion, GPUs: snapshot.GPUs()}
	if err != nil {
		status.Error = err.Error()
	}
	return status
}

func (s statusResult) print(out io.Writer) error {
	table := newTable(out)
	colors := paletteFor(out)
	s.Fence.print(table, colors)
	fmt.Fprintln(table)
	s.Reserve.print(table, colors)
	fmt.Fprintln(table)
	s.Checkpoint.print(table, colors, time.Now())
	return table.Flush()
}

func formatMode(mode config.Mode, colors palette) string {
	switch mode {
	case config.Enforce:
		return colors.colorize(green, string(mode))
	case config.Audit:
		return colors.colorize(yellow, string(mode))
	default:
		return string(mode)
	}
}

func (s fenceStatus) print(table io.Writer, colors palette) {
	mode := formatMode(s.Mode, colors)
	if len(s.GPUs) == 0 {
		fmt.Fprintf(table, "Fence: %s, with no GPU\n", mode)
	} else {
		driver := printable.String(cmp.Or(s.Driver, "of unknown version"))
		fmt.Fprintf(table, "Fence: %s, with driver %s\n\nDEVICE\tUUID\tPOD\n", mode, driver)
	}
	for _, gpu := range s.GPUs {
		uuid := printable.String(cmp.Or(gpu.UUID, "?"))
		fmt.Fprintf(table, "%s\t%s\t%s\n", gpu.Device, uuid, formatOwners(gpu, colors))
	}
	if s.Error != "" {
		fmt.Fprintln(table, colors.colorize(red, "This is incomplete: "+printable.String(s.Error)))
	}
}

// formatOwners lists the pods that gpu is allocated to, and marks the pods that do not run under the shim.
func formatOwners(gpu usage.GPU, colors palette) string {
	var owners []string
	for _, pod := range gpu.Pods {
		owner := printable.String(pod.String())
		if !pod.Guarded && pod.Privileged {
			owner += colors.colorize(red, " (privileged, outside the RuntimeClass)")
		} else if !pod.Guarded {
			owner += " (outside the RuntimeClass)"
		}
		owners = append(owners, owner)
	}
	return cmp.Or(strings.Join(owners, ", "), "-")
}

func (s checkpointStatus) print(table io.Writer, colors palette, now time.Time) {
	mode := formatMode(s.Mode, colors)
	if len(s.Notices) == 0 {
		fmt.Fprintf(table, "Checkpoint: %s, with no notice\n", mode)
		return
	}
	fmt.Fprintf(table, "Checkpoint: %s\n\nNOTICE\tDEADLINE\tREASON\n", mode)
	for _, n := range s.Notices {
		reasonColor := red
		if n.IsWarning() {
			reasonColor = yellow
		}
		reason := colors.colorize(reasonColor, printable.String(n.Reason))
		fmt.Fprintf(table, "%s\t%s\t%s\n", printable.String(n.Source), formatDeadline(n, now), reason)
	}
}

func formatDeadline(n notice.Notice, now time.Time) string {
	if n.IsWarning() {
		return "none"
	}
	timeLeft := n.Deadline.Sub(now).Round(time.Second)
	if timeLeft < 0 {
		return (-timeLeft).String() + " ago"
	}
	return "in " + timeLeft.String()
}
