package commands

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
)

const (
	// maxRecentPods is how many pods the command lists when the user names no pod.
	maxRecentPods = 20

	// timelineTimeFormat is RFC 3339 with milliseconds.
	timelineTimeFormat = "2006-01-02T15:04:05.000Z07:00"
)

func whyCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:         "why",
		Usage:        "explain why a pod stopped or its pull was refused; with no argument, list recent pods",
		ArgsUsage:    "[NAMESPACE/POD]",
		Flags:        []cli.Flag{outputFlag()},
		ArgValidator: atMostArgs(1),
		Action: func(_ context.Context, command *cli.Command) error {
			entries, err := journal.Journal(node.journal).Read()
			if err != nil {
				return fmt.Errorf("read the journal: %w", err)
			}
			reports := journal.Reports(entries)
			if !command.Args().Present() {
				reports = slices.DeleteFunc(reports, func(r journal.Report) bool { return r.Running })
				reports = reports[max(len(reports)-maxRecentPods, 0):]
				return printResult(command, reports, func(out io.Writer) error { return printRecent(out, reports) })
			}

			name := qualifiedPodName(command.Args().First())
			reports = slices.DeleteFunc(reports, func(r journal.Report) bool { return r.Pod.String() != name })
			if len(reports) == 0 {
				return fmt.Errorf("this node has no record of %q: "+
					"a stop is recorded only on the pod's own node, under the gpuguard RuntimeClass", name)
			}
			return printResult(command, reports, func(out io.Writer) error { return printTimelines(out, reports) })
		},
	}
}

func printRecent(out io.Writer, reports []journal.Report) error {
	table := newTable(out)
	fmt.Fprintln(table, "TIME\tPOD\tWHY")
	for _, r := range reports {
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Time.Format(time.RFC3339), printable.String(r.Pod.String()), summarize(r))
	}
	return table.Flush()
}

// printTimelines prints the journal entries of each report. There are several reports if
// several pods have had the same name.
func printTimelines(out io.Writer, reports []journal.Report) error {
	table := newTable(out)
	for i, r := range reports {
		if i > 0 {
			fmt.Fprintln(table)
		}
		name := r.Pod.String()
		if len(reports) > 1 {
			name += " (UID " + r.Pod.UID + ")"
		}
		fmt.Fprintf(table, "%s: %s\n", printable.String(name), summarize(r))
		printEntries(table, r.Timeline)
	}
	return table.Flush()
}

func printEntries(table io.Writer, entries []journal.Entry) {
	for _, entry := range entries {
		fmt.Fprintf(table, "  %s\t%s\t%s\n",
			entry.Time.Format(timelineTimeFormat), printable.String(entry.Container), printable.String(entry.Message))
	}
}

// summarize returns the report's cause in one line, with a remark if Kubernetes did not report that cause.
func summarize(r journal.Report) string {
	sentence := printable.String(journal.Explain(r.Cause, r.Detail))
	switch {
	case r.Running:
		return "the pod has not stopped"
	case r.Cause == journal.CauseProbeFailure:
		return sentence + " (inferred; kubelet's Unhealthy Events have the probe's output)"
	case r.Inferred:
		return sentence + " (as measured at the stop; Kubernetes has not confirmed it)"
	default:
		return sentence
	}
}
