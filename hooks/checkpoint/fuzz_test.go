package checkpoint

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/saver"
	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/hooks/notice"
)

func FuzzTheJobsAnswer(f *testing.F) {
	word := regexp.MustCompile(`(^|[\s\v\x85\pZ])(finished|interrupted)($|[\s\v\x85\pZ])`)
	box, err := openMailbox(f.TempDir())
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, box.fifo.Close()) })
	for _, answer := range []string{"", "\n", "unfinished\n", "finished\r\n", "ok\nfinished"} {
		f.Add([]byte(answer))
	}
	f.Fuzz(func(t *testing.T, answer []byte) {
		// More might not fit, and the write would block.
		answer = answer[:min(len(answer), maxLineSize)]
		require.NoError(t, os.WriteFile(filepath.Join(box.dir, doneName), answer, 0))
		wrote, last := box.take()
		assert.Equal(t, len(answer) > 0, wrote)
		assert.Equal(t, word.Match(answer), last != sequence.NoWord)
		wrote, _ = box.take()
		assert.False(t, wrote, "nothing is left to pass for the next answer")
	})
}

func FuzzAReasonForgesNoLogLine(f *testing.F) {
	path := filepath.Join(f.TempDir(), "stderr")
	require.NoError(f, unix.Mkfifo(path, 0o600))
	reader, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(f, err)
	pipe := openLog(path)
	f.Cleanup(func() { pipe.close(); assert.NoError(f, reader.Close()) })
	for _, reason := range []string{"EC2 will stop the spot instance", "a\"\ngpuguard: \x1b[2J", strings.Repeat("\xff", maxLineSize)} {
		f.Add(reason)
	}
	f.Fuzz(func(t *testing.T, reason string) {
		now, buffer := time.Now(), make([]byte, 2*maxLineSize)
		for _, line := range []string{
			signalLine(message{Kind: "notice", Reason: reason}, syscall.SIGUSR1, saver.Choice{}, now),
			noticeLine(notice.Notice{Reason: reason}, now),
		} {
			pipe.write(line)
			n, err := reader.Read(buffer)
			require.NoError(t, err)
			assert.LessOrEqual(t, n, maxLineSize)
			require.Regexp(t, `^gpuguard: notice: \PC*\n$`, string(buffer[:n]))
			if len(reason) <= notice.MaxReasonLength {
				assert.Contains(t, string(buffer[:n]), strconv.Quote(reason)+"; ")
			}
		}
	})
}
