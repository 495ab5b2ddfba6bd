package checkpoint

import (
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/units"
)

const (
	linePrefix = "gpuguard: "
	// maxLineSize is PIPE_BUF: the kernel takes such a write whole or not at all.
	maxLineSize = 4096
)

// logPipe writes to a container's log. While it is open, containerd reads on
// although the container has exited. The zero value drops every line.
type logPipe struct {
	fd   int
	open bool
}

// openLog leaves a log that is no FIFO alone.
func openLog(path string) logPipe {
	if info, err := os.Stat(path); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		return logPipe{}
	}
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	return logPipe{fd: fd, open: err == nil}
}

// write drops the line rather than wait for a full pipe.
func (p logPipe) write(line string) {
	if line = linePrefix + line; p.open {
		_, _ = unix.Write(p.fd, []byte(line[:min(len(line), maxLineSize-1)]+"\n"))
	}
}

func (p logPipe) close() {
	if p.open {
		_ = unix.Close(p.fd)
	}
}

// signalLine quotes the reason, which anyone may have written.
func signalLine(msg message, signal syscall.Signal, choice saver.Choice, now time.Time) string {
	line := fmt.Sprintf("%s: %q", msg.Kind, msg.Reason)
	switch {
	case len(choice.Savers) == 0:
		return line + "; " + noSaverText(signal, choice)
	case msg.Deadline.IsZero():
		return line + "; sending " + signalName(signal)
	default:
		return line + "; sending " + signalName(signal) + " with " + units.Seconds(max(msg.Deadline.Sub(now), 0)) + " to save"
	}
}

func noticeLine(n notice.Notice, now time.Time) string {
	return fmt.Sprintf("notice: %q; the node may go away in %s", n.Reason, units.Seconds(max(n.Deadline.Sub(now), 0)))
}
