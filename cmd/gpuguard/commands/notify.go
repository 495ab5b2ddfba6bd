package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/units"
)

// notifySource is the source name of the notices that the notify command raises.
const notifySource = "notify"

// notifyResult is the JSON output of notify.
type notifyResult struct {
	Notice    *notice.Notice `json:"notice,omitempty"`
	Withdrawn bool           `json:"withdrawn"`
	Signalled int            `json:"signalled"`
}

func notifyCommand(node nodePaths) *cli.Command {
	return &cli.Command{
		Name:  "notify",
		Usage: "notify this node's workloads that the node is about to shut down",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "reason", Usage: "the `TEXT` that workloads and their owners see"},
			&cli.StringFlag{Name: "in", Usage: "the `TIME` left, such as 60s or 2m"},
			&cli.BoolFlag{Name: "warning", Usage: "raise a warning, which has no deadline, instead of using --in"},
			&cli.BoolFlag{Name: "cancel", Usage: "withdraw the notice"},
			outputFlag(),
		},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			result, err := updateNoticeStore(notice.Store(node.notices), command)
			if err != nil {
				return err
			}
			// The change is already stored, so print the result even if a shim does not answer.
			signalled, broadcastErr := notice.Broadcast(ctx, node.shimSockets)
			result.Signalled = signalled
			printErr := printResult(command, result, result.print)
			return errors.Join(printErr, broadcastErr)
		},
	}
}

// updateNoticeStore raises or withdraws the notice, as the command's flags request.
func updateNoticeStore(store notice.Store, command *cli.Command) (notifyResult, error) {
	reason := strings.TrimSpace(command.String("reason"))
	isWarning := command.Bool("warning")
	hasDeadline := command.IsSet("in")

	if command.Bool("cancel") {
		if hasDeadline || isWarning {
			return notifyResult{}, errors.New("--cancel cannot be used with --in or --warning")
		}
		withdrawn, err := store.Withdraw(notifySource)
		return notifyResult{Withdrawn: withdrawn}, err
	}

	hasExactlyOneKind := hasDeadline != isWarning
	if reason == "" || !hasExactlyOneKind {
		return notifyResult{}, errors.New(
			"give --reason and one of --in and --warning, as in: gpuguard notify --reason 'spot reclaim' --in 60s")
	}
	n := notice.Notice{Source: notifySource, Reason: reason, Raised: time.Now().UTC()}
	if hasDeadline {
		timeLeft, err := units.ParseDuration(command.String("in"))
		if err != nil {
			return notifyResult{}, fmt.Errorf("--in: %w", err)
		}
		n.Deadline = n.Raised.Add(timeLeft)
	}
	return notifyResult{Notice: &n}, store.Put(n)
}

func (r notifyResult) print(out io.Writer) error {
	var text string
	switch {
	case r.Withdrawn:
		text = "Notice withdrawn."
	case r.Notice == nil:
		text = "There was no notice to withdraw."
	case r.Notice.IsWarning():
		text = fmt.Sprintf("Warning raised. Containers signalled: %d.", r.Signalled)
	default:
		text = fmt.Sprintf("Notice raised, with its deadline at %s. Containers signalled: %d.",
			r.Notice.Deadline.Format(time.RFC3339), r.Signalled)
		if !r.Notice.Imminent(r.Notice.Raised) {
			text += " The others are signalled closer to the deadline."
		}
	}
	_, err := fmt.Fprintln(out, text)
	return err
}
