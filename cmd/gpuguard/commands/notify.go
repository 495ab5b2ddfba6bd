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

const notifySource = "notify"

// notifyResult is the JSON output of notify.
type notifyResult struct {
	Notice    *notice.Notice `json:"notice,omitempty"`
	Withdrawn bool           `json:"withdrawn"`
	Signalled int            `json:"signalled"`
}

func notifyCommand(at nodePaths) *cli.Command {
	return &cli.Command{
		Name:  "notify",
		Usage: "tell this node's jobs that it is going away",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "reason", Usage: "the `TEXT` that jobs and their owners see"},
			&cli.StringFlag{Name: "in", Usage: "the `TIME` left, such as 60s or 2m"},
			&cli.BoolFlag{Name: "warning", Usage: "advise with no deadline, in place of --in"},
			&cli.BoolFlag{Name: "cancel", Usage: "withdraw the notice"},
			outputFlag(),
		},
		ArgValidator: atMostArgs(0),
		Action: func(ctx context.Context, command *cli.Command) error {
			result, err := updateNoticeStore(notice.Store(at.notices), command)
			if err != nil {
				return err
			}
			// The notice stands, and is reported, even if some shim did not answer.
			result.Signalled, err = notice.Broadcast(ctx, at.shimSockets)
			return errors.Join(printResult(command, result, result.print), err)
		},
	}
}

func updateNoticeStore(board notice.Store, command *cli.Command) (result notifyResult, err error) {
	reason, warning := strings.TrimSpace(command.String("reason")), command.Bool("warning")
	if command.Bool("cancel") {
		if command.IsSet("in") || warning {
			return result, errors.New("--cancel goes with neither --in nor --warning")
		}
		result.Withdrawn, err = board.Withdraw(notifySource)
		return result, err
	}
	if reason == "" || command.IsSet("in") == warning {
		return result, errors.New("give --reason and one of --in and --warning, as in: gpuguard notify --reason 'spot reclaim' --in 60s")
	}
	n := notice.Notice{Source: notifySource, Reason: reason, Raised: time.Now().UTC()}
	if !warning {
		left, err := units.ParseDuration(command.String("in"))
		if err != nil {
			return result, fmt.Errorf("--in: %w", err)
		}
		n.Deadline = n.Raised.Add(left)
	}
	return notifyResult{Notice: &n}, board.Put(n)
}

func (r notifyResult) print(out io.Writer) error {
	var text string
	switch n := r.Notice; {
	case r.Withdrawn:
		text = "Notice withdrawn."
	case n == nil:
		text = "There was no notice to withdraw."
	case n.IsWarning():
		text = fmt.Sprintf("Warning raised. Containers signalled: %d.", r.Signalled)
	default:
		text = fmt.Sprintf("Notice raised, with its deadline at %s. Containers signalled: %d.", n.Deadline.Format(time.RFC3339), r.Signalled)
		if !n.Imminent(n.Raised) {
			text += " The others are signalled as the deadline draws near."
		}
	}
	_, err := fmt.Fprintln(out, text)
	return err
}
