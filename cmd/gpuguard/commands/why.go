package commands

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// maxRecentPods is how many pods are listed when none is named.
const maxRecentPods = 20

func whyCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "why",
		Usage:        "explain a pod's stop or its refused pull; with no pod, list the recent ones",
		ArgsUsage:    "[NAMESPACE/POD]",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(1),
		Action: func(_ context.Context, command *cli.Command) error {
			entries, err := journal.Journal(at.journal).Read()
			if err != nil {
				return fmt.Errorf("read the journal: %w", err)
			}
			reports := journal.Reports(entries)
			if !command.Args().Present() {
				reports = reports[max(len(reports)-maxRecentPods, 0):]
				return printResult(command, reports, func(out io.Writer) error { return printRecent(out, reports) })
			}
			name := command.Args().First()
			if !strings.Contains(name, "/") {
				name = "default/" + name
			}
			reports = slices.DeleteFunc(reports, func(r journal.Report) bool { return r.Pod.String() != name })
			if len(reports) == 0 {
				return fmt.Errorf("this node has no record of %q: a stop is recorded only on the pod's own node, under the gpuguard RuntimeClass", name)
			}
			return printResult(command, reports, func(out io.Writer) error { return printTimelines(out, reports) })
		},
	}
}

func printRecent(out io.Writer, reports []journal.Report) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TIME\tPOD\tWHY")
	for _, r := range reports {
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Time.Format(time.RFC3339), printable.String(r.Pod.String()), headline(r))
	}
	return table.Flush()
}

func printTimelines(out io.Writer, reports []journal.Report) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for i, r := range reports {
		if i > 0 {
			fmt.Fprintln(table)
		}
		name := r.Pod.String()
		if len(reports) > 1 {
			name += " (UID " + r.Pod.UID + ")"
		}
		fmt.Fprintf(table, "%s: %s\n", printable.String(name), headline(r))
		for _, entry := range r.Timeline {
			fmt.Fprintf(table, "  %s\t%s\t%s\n", entry.Time.Format("2006-01-02T15:04:05.000Z07:00"), printable.String(entry.Container), printable.String(entry.Message))
		}
	}
	return table.Flush()
}

func headline(r journal.Report) string {
	sentence := printable.String(journal.Explain(r.Cause, r.Detail))
	switch {
	case r.Cause == journal.CauseProbeFailure:
		return sentence + " (inferred; kubelet's Unhealthy Events have the probe's output)"
	case r.Inferred:
		return sentence + " (as measured at the stop; Kubernetes has not confirmed it)"
	default:
		return sentence
	}
}
