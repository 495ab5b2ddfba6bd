package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/imageservice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/gate"
)

const (
	// maxListedPods is how many of the largest writers the text shows.
	maxListedPods = 5

	barWidth  = 60
	barLegend = " # used   + reserved   . for pulls   _ floor and margin   ! used of the floor"
)

type reserveStatus struct {
	api.Status

	// GateRunning is unset if the figures were measured without the gate, and so show no pulls.
	GateRunning bool `json:"gateRunning"`
}

// callGate makes a call to the gate. Where none runs, this process works the answer out.
func callGate[Request, Reply any](
	ctx context.Context, at nodePaths, method api.Method[Request, Reply], request Request,
	locally func(*gate.Admission, context.Context, Request) (Reply, error),
) (reply Reply, running bool, err error) {
	if reply, err = method.Call(ctx, at.gateSocket, request); !errors.Is(err, api.ErrNoGate) {
		return reply, true, err
	}
	settings, _ := at.config.Peek()
	conn, err := containerd.Dial(settings.Containerd.Address)
	if err := errors.Join(err, log.SetLevel("error")); err != nil {
		return reply, false, err
	}
	defer conn.Close()
	reply, err = locally(imageservice.NewAdmission(ctx, conn, func(context.Context) config.Config { return settings }), ctx, request)
	return reply, false, err
}

func (s reserveStatus) print(table io.Writer, paint palette) {
	fmt.Fprintf(table, "Reserve: %s, with thresholds from %s\n", paint.mode(config.Mode(s.Mode)), s.Thresholds)
	if !s.GateRunning {
		fmt.Fprintln(table, paint.colorize(red, "The gate is not running, so no pull is checked."))
	}
	printFilesystems(table, s.Filesystems)
	fmt.Fprintln(table)
	for _, filesystem := range s.Filesystems {
		fmt.Fprintln(table, usageBar(filesystem.Bytes, paint))
	}
	fmt.Fprintln(table, barLegend)
	if len(s.Pulls) > 0 {
		fmt.Fprintln(table, "\nPULL\tPOD\tAGE\tPROGRESS")
	}
	for _, pull := range s.Pulls {
		pod := "-"
		if pull.Pod != nil {
			pod = pull.Pod.String()
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", printable.String(pull.Image), printable.String(pod), time.Since(pull.Started).Round(time.Second), pull.DescribeProgress())
	}
	if len(s.Pods) > 0 {
		fmt.Fprintln(table, "\nPOD\tWRITTEN\tREQUEST")
	}
	for _, use := range s.Pods[:min(len(s.Pods), maxListedPods)] {
		fmt.Fprintf(table, "%s\t%s\t%s\n", printable.String(use.Pod.String()), formatWritten(use), units.Bytes(use.Request))
	}
	if use := s.Filling; use != nil {
		fmt.Fprintf(table, "\nPod %s is filling the disk: it has written %s, and requests %s.\n", printable.String(use.Pod.String()), formatWritten(*use), units.Bytes(use.Request))
	}
}

func formatWritten(use api.PodUsage) string {
	if use.Partial {
		return "at least " + units.Bytes(use.Written)
	}
	return units.Bytes(use.Written)
}

func printFilesystems(table io.Writer, filesystems []api.Filesystem) {
	fmt.Fprintln(table, "\nSIZE\tFREE\tRESERVED\tFLOOR\tMARGIN\tFOR PULLS\tFILESYSTEM")
	for _, filesystem := range filesystems {
		room := filesystem.Bytes
		fmt.Fprintf(table, "%s\t%s\t%s\t%s (%s)\t%s\t%s\t%s\n", units.Bytes(room.Capacity), units.Bytes(room.Free), units.Bytes(room.Reserved),
			units.Bytes(room.Threshold), room.ThresholdSource, units.Bytes(room.Margin), units.Bytes(room.AvailableForPulls()), printable.String(filesystem.Path))
	}
}

// usageBar draws a filesystem from empty to full.
func usageBar(room api.Space, paint palette) string {
	used, limit := room.Capacity-room.Free, room.Capacity-room.Threshold-room.Margin
	// Each stretch reaches up to a number of bytes, unless an earlier one has passed that.
	stretches := []struct {
		mark  string
		shade color
		upTo  int64
	}{
		{"#", "", min(used, limit)},
		{"!", red, used},
		{"+", yellow, used + room.Reserved},
		{".", green, limit},
		{"_", "", room.Capacity},
	}
	text, drawn := "[", 0
	for _, stretch := range stretches {
		end := min(int(float64(stretch.upTo)/float64(max(room.Capacity, 1))*barWidth+0.5), barWidth)
		if end > drawn {
			text, drawn = text+paint.colorize(stretch.shade, strings.Repeat(stretch.mark, end-drawn)), end
		}
	}
	return text + "]"
}
