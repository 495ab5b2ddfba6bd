package source

import (
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
)

var epoch = time.Unix(1_000_000, 0).UTC()

func TestNewNotice(t *testing.T) {
	at := func(seconds time.Duration) time.Time { return epoch.Add(seconds * time.Second) }
	stored := notice.Notice{Source: "s", ID: "old", Raised: at(-10), Deadline: at(20)}
	for name, tc := range map[string]struct {
		event        event
		wantRaised   time.Time
		wantDeadline time.Time
	}{
		"a repeat": {
			event:        event{id: "old", timeLeft: time.Minute},
			wantRaised:   at(-10),
			wantDeadline: at(20),
		},
		"another event": {
			event:        event{id: "new", timeLeft: time.Minute},
			wantRaised:   epoch,
			wantDeadline: at(60),
		},
		"rescheduled": {
			event:        event{id: "old", deadline: at(3600)},
			wantRaised:   at(-10),
			wantDeadline: at(3600),
		},
		"just overdue": {
			event:        event{id: "new", deadline: at(-1)},
			wantRaised:   epoch,
			wantDeadline: at(30),
		},
		"overdue, repeated": {
			event:        event{id: "old", deadline: at(-1)},
			wantRaised:   at(-10),
			wantDeadline: at(20),
		},
		"long overdue": {
			event:        event{id: "new", deadline: at(-3600)},
			wantRaised:   epoch,
			wantDeadline: at(-3600),
		},
		"a warning": {
			event:        event{id: "new"},
			wantRaised:   epoch,
			wantDeadline: time.Time{},
		},
	} {
		n := newNotice("s", tc.event, stored, epoch)
		assert.Equal(t, tc.wantRaised, n.Raised, name)
		assert.Equal(t, tc.wantDeadline, n.Deadline, name)
	}
}

func TestNewNoticeSanitizesTheReason(t *testing.T) {
	n := newNotice("s", event{reason: "a\n\x1b[2J" + strings.Repeat("€", 1000)}, notice.Notice{}, epoch)
	assert.True(t, strings.HasPrefix(n.Reason, "a  [2J€"))
	assert.True(t, utf8.ValidString(n.Reason))
	assert.NoError(t, notice.Store(t.TempDir()).Put(n))
}
