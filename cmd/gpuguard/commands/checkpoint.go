package commands

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// planTimeout limits the search for the pod's shim.
const planTimeout = 5 * time.Second

// checkpointResult is the output of "gpuguard checkpoint".
type checkpointResult struct {
	Containers []containerPlan `json:"containers"`
	// Timeline has the journal entries of the rehearsal. A dry run has none.
	Timeline []journal.Entry `json:"timeline,omitempty"`
}

type containerPlan struct {
	Name string `json:"name"`
	// Signal is empty if the container has not opted in.
	Signal string `json:"signal,omitempty"`
	// Awaited is true if the pod's stop waits for the container's save.
	Awaited bool `json:"awaited"`
	// Processes has the processes that catch the signal.
	Processes []processPlan `json:"processes"`
}

type processPlan struct {
	PID       int64  `json:"pid"`
	Name      string `json:"name"`
	Signalled bool   `json:"signalled"`
	Reason    string `json:"reason"`
}

func checkpointCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:      "checkpoint",
		Usage:     "rehearse one pod's save: send its checkpoint signal, and report what follows",
		ArgsUsage: "NAMESPACE/POD",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "dry-run", Usage: "send no signal, and show which processes would get it and why"},
			outputFlag(),
		},
		ArgValidator: atMostArgs(1),
		Action: func(ctx context.Context, command *cli.Command) error {
			if !command.Args().Present() {
				return errors.New("name a pod, as in: gpuguard checkpoint default/train --dry-run")
			}
			namespace, name, _ := strings.Cut(qualifiedPodName(command.Args().First()), "/")
			request := &api.CheckpointRequest{Pod: &api.Pod{Namespace: namespace, Name: name}, DryRun: command.Bool("dry-run")}
			result, err := requestCheckpoint(ctx, node.shimSockets, request)
			if err != nil {
				return err
			}
			if err := printResult(command, result, result.print); err != nil || request.GetDryRun() {
				return err
			}
			return result.rehearsalError()
		},
	}
}

// qualifiedPodName adds the namespace "default" to a name without a namespace.
func qualifiedPodName(name string) string {
	if strings.Contains(name, "/") {
		return name
	}
	return "default/" + name
}

// requestCheckpoint sends the request to every shim. Only the pod's own shim acts on it.
func requestCheckpoint(ctx context.Context, shimSockets string, request *api.CheckpointRequest) (checkpointResult, error) {
	replies, callErr := api.CallShims(ctx, shimSockets, func(shim api.ShimService) (*api.CheckpointResponse, error) {
		// A rehearsal has no time limit here, so a dry run first finds out whether this is the right shim.
		planCtx, cancel := context.WithTimeout(ctx, planTimeout)
		defer cancel()
		plan, err := shim.Checkpoint(planCtx, &api.CheckpointRequest{Pod: request.GetPod(), DryRun: true})
		if request.GetDryRun() || len(plan.GetContainers()) == 0 {
			return plan, err
		}
		return shim.Checkpoint(ctx, request)
	})
	pod := request.GetPod().Workload().String()
	i := slices.IndexFunc(replies, func(reply *api.CheckpointResponse) bool { return len(reply.GetContainers()) > 0 })
	if i < 0 && callErr != nil {
		const text = "no shim has answered for %q; a shim from before an upgrade may lack this command: %w"
		return checkpointResult{}, fmt.Errorf(text, pod, callErr)
	}
	if i < 0 {
		return checkpointResult{}, fmt.Errorf("no container of %q is running on this node under the gpuguard RuntimeClass", pod)
	}
	if refusal := replies[i].GetRefusal(); refusal != "" {
		return checkpointResult{}, fmt.Errorf("cannot rehearse the save of %q: %s", pod, refusal)
	}
	return newCheckpointResult(replies[i])
}

func newCheckpointResult(reply *api.CheckpointResponse) (result checkpointResult, err error) {
	for _, c := range reply.GetContainers() {
		plan := containerPlan{Name: c.GetName(), Signal: c.GetSignal(), Awaited: c.GetAwaited(), Processes: []processPlan{}}
		for _, p := range c.GetProcesses() {
			process := processPlan{PID: p.GetPid(), Name: p.GetName(), Signalled: p.GetSignalled(), Reason: p.GetReason()}
			plan.Processes = append(plan.Processes, process)
		}
		result.Containers = append(result.Containers, plan)
	}
	if timeline := reply.GetTimeline(); len(timeline) > 0 {
		err = json.Unmarshal(timeline, &result.Timeline)
	}
	return result, err
}

// rehearsalError returns an error unless a process was signalled and every save has ended well.
func (r checkpointResult) rehearsalError() error {
	if !slices.ContainsFunc(r.Timeline, func(e journal.Entry) bool { return len(e.Signalled) > 0 }) {
		return errors.New("no process got the checkpoint signal")
	}
	for _, entry := range r.Timeline {
		if entry.Save != nil && (entry.Save.Outcome == journal.SaveTimedOut || entry.Save.Outcome == journal.SaveFailed) {
			return fmt.Errorf("container %s: %s", printable.String(entry.Container), printable.String(entry.Message))
		}
	}
	return nil
}

func (r checkpointResult) print(out io.Writer) error {
	table := newTable(out)
	for _, c := range r.Containers {
		fmt.Fprintf(table, "Container %s: %s\n", printable.String(c.Name), c.summary())
		for _, p := range c.Processes {
			verdict := "passed over"
			if p.Signalled {
				verdict = "signalled"
			}
			fmt.Fprintf(table, "  %q\tPID %d\t%s:\t%s\n", p.Name, p.PID, verdict, printable.String(p.Reason))
		}
	}
	if len(r.Timeline) > 0 {
		fmt.Fprintln(table, "Rehearsal:")
		printEntries(table, r.Timeline)
	}
	return table.Flush()
}

func (c containerPlan) summary() string {
	switch {
	case c.Signal == "":
		return "it has not opted in"
	case len(c.Processes) == 0:
		return "no process catches " + c.Signal
	case !slices.ContainsFunc(c.Processes, func(p processPlan) bool { return p.Signalled }):
		return "no process that catches " + c.Signal + " would save"
	case c.Awaited:
		return "it gets " + c.Signal + ", and the pod's stop waits for its save"
	default:
		return "it gets " + c.Signal + ", but the pod's stop waits only for the containers with GPUs"
	}
}
