package commands

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/printable"
	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/storage/api"
	"github.com/gpuguard/gpuguard/storage/gate"
)

const (
	// maxListedPods is how many pods the text output lists. They are the pods that have written the most.
	maxListedPods = 5

	barWidth  = 60
	barLegend = " # used   + reserved   . for pulls   _ floor and margin   ! used of the floor"
)

type reserveStatus struct {
	api.Status

	// GateRunning is false if this process measured the status itself. The status then lists no pulls.
	GateRunning bool `json:"gateRunning"`
}

func readReserveStatus(ctx context.Context, node nodePaths) (reserveStatus, error) {
	fallback := func(admission *gate.Admission, ctx context.Context, _ struct{}) (api.Status, error) {
		return admission.Status(ctx)
	}
	status, gateRunning, err := callGate(ctx, node, api.StatusMethod, struct{}{}, fallback)
	return reserveStatus{Status: status, GateRunning: gateRunning}, err
}

func (s reserveStatus) print(table io.Writer, colors palette) {
	fmt.Fprintf(table, "Reserve: %s, with thresholds from %s\n", formatMode(config.Mode(s.Mode), colors), s.Thresholds)
	if !s.GateRunning {
		fmt.Fprintln(table, colors.colorize(red, "The gate is not running, so no pull is checked."))
	}

	printFilesystems(table, s.Filesystems)
	fmt.Fprintln(table)
	for _, filesystem := range s.Filesystems {
		fmt.Fprintln(table, usageBar(filesystem.Bytes, colors))
	}
	fmt.Fprintln(table, barLegend)

	printPulls(table, s.Pulls)
	printPodUsage(table, s.Pods)
	if s.Filling != nil {
		fmt.Fprintf(table, "\nPod %s is filling the disk: it has written %s, and requests %s.\n",
			printable.String(s.Filling.Pod.String()), formatWritten(*s.Filling), units.Bytes(s.Filling.Request))
	}
}

func printPulls(table io.Writer, pulls []api.Pull) {
	if len(pulls) == 0 {
		return
	}
	fmt.Fprintln(table, "\nPULL\tPOD\tAGE\tPROGRESS")
	for _, pull := range pulls {
		pod := "-"
		if pull.Pod != nil {
			pod = pull.Pod.String()
		}
		age := time.Since(pull.Started).Round(time.Second)
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n",
			printable.String(pull.Image), printable.String(pod), age, pull.DescribeProgress())
	}
}

func printPodUsage(table io.Writer, pods []api.PodUsage) {
	if len(pods) == 0 {
		return
	}
	fmt.Fprintln(table, "\nPOD\tWRITTEN\tREQUEST")
	for _, podUsage := range pods[:min(len(pods), maxListedPods)] {
		fmt.Fprintf(table, "%s\t%s\t%s\n",
			printable.String(podUsage.Pod.String()), formatWritten(podUsage), units.Bytes(podUsage.Request))
	}
}

func formatWritten(podUsage api.PodUsage) string {
	if podUsage.Partial {
		return "at least " + units.Bytes(podUsage.Written)
	}
	return units.Bytes(podUsage.Written)
}

func printFilesystems(table io.Writer, filesystems []api.Filesystem) {
	fmt.Fprintln(table, "\nSIZE\tFREE\tRESERVED\tFLOOR\tMARGIN\tFOR PULLS\tFILESYSTEM")
	for _, filesystem := range filesystems {
		space := filesystem.Bytes
		fmt.Fprintf(table, "%s\t%s\t%s\t%s (%s)\t%s\t%s\t%s\n",
			units.Bytes(space.Capacity),
			units.Bytes(space.Free),
			units.Bytes(space.Reserved),
			units.Bytes(space.Threshold), space.ThresholdSource,
			units.Bytes(space.Margin),
			units.Bytes(space.AvailableForPulls()),
			printable.String(filesystem.Path))
	}
}

// usageBar draws a filesystem's space as a bar of barWidth characters, with the used space on the left.
// barLegend explains the characters.
func usageBar(space api.Space, colors palette) string {
	used := space.Capacity - space.Free
	usable := space.Capacity - space.Threshold - space.Margin
	// Each segment starts where the bar so far ends, and ends at endBytes. A segment is left out
	// if the bar has already passed its end.
	segments := []struct {
		char     string
		color    color
		endBytes int64
	}{
		{"#", noColor, min(used, usable)},
		{"!", red, used},
		{"+", yellow, used + space.Reserved},
		{".", green, usable},
		{"_", noColor, space.Capacity},
	}

	var bar strings.Builder
	column := 0
	for _, segment := range segments {
		fraction := float64(segment.endBytes) / float64(max(space.Capacity, 1))
		endColumn := min(int(fraction*barWidth+0.5), barWidth) // Adding 0.5 rounds to the nearest column.
		if endColumn > column {
			bar.WriteString(colors.colorize(segment.color, strings.Repeat(segment.char, endColumn-column)))
			column = endColumn
		}
	}
	return "[" + bar.String() + "]"
}
