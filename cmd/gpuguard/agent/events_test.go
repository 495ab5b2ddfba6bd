package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestEventForSkipsAnOrdinaryStop(t *testing.T) {
	for cause, want := range map[journal.Cause]bool{journal.CauseUnknown: false, journal.CauseDiskPressure: true} {
		_, got := eventFor(journal.Entry{Kind: journal.KindStop, Cause: cause, Pod: workload.Pod{UID: "uid"}})
		assert.Equal(t, want, got, cause)
	}
}

func TestPullEventLimiterAllowsOneRefusalPerPodAndInterval(t *testing.T) {
	limiter := pullEventLimiter{}
	start := time.Now()
	allow := func(podUID string, kind journal.Kind, elapsed time.Duration) bool {
		return limiter.allow(journal.Entry{Pod: workload.Pod{UID: podUID}, Kind: kind, Time: start.Add(elapsed)})
	}
	assert.True(t, allow("a", journal.KindPullRefused, 0), "the first refusal")
	assert.False(t, allow("a", journal.KindPullRefused, time.Minute), "a repeat within the interval")
	assert.True(t, allow("b", journal.KindPullRefused, time.Minute), "another pod")
	assert.True(t, allow("a", journal.KindSignal, time.Minute), "another kind")
	assert.True(t, allow("a", journal.KindSignal, time.Minute), "a repeat of a kind that is not limited")
	assert.True(t, allow("a", journal.KindPullRefused, pullEventInterval), "a repeat after the interval")
}

func TestNoticeEventsReportsRenewedAndEndedNotices(t *testing.T) {
	now := time.Now()
	unchanged := notice.Notice{Source: "kept", Raised: now}
	before := []notice.Notice{
		unchanged,
		{Source: "gone", Reason: "a\nb", Raised: now},
		{Source: "renewed", Raised: now},
	}
	after := []notice.Notice{
		unchanged,
		{Source: "renewed", Reason: "again", Raised: now.Add(time.Second)},
	}

	var got []string
	for _, event := range noticeEvents(before, after, now) {
		got = append(got, event.Reason+": "+event.Message)
	}
	assert.Equal(t, []string{
		"NodeNotice: Warning from renewed: again",
		"NodeNoticeEnded: No longer in force, from gone: a b",
	}, got)
}
