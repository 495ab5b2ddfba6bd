package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestARepeatedRefusalIsNewsOnlyNowAndThen(t *testing.T) {
	refusals, began := pullEventLimiter{}, time.Now()
	isNews := func(uid string, kind journal.Kind, after time.Duration) bool {
		return refusals.allow(journal.Entry{Pod: workload.Pod{UID: uid}, Kind: kind, Time: began.Add(after)})
	}
	assert.Equal(t, []bool{true, false, true, true, true, true}, []bool{
		isNews("a", journal.KindPullRefused, 0), isNews("a", journal.KindPullRefused, time.Minute), isNews("b", journal.KindPullRefused, time.Minute),
		isNews("a", journal.KindSignal, time.Minute), isNews("a", journal.KindSignal, time.Minute), isNews("a", journal.KindPullRefused, pullEventInterval),
	})
}

func TestTheNodeGetsAnEventForEachChangeOfItsNotices(t *testing.T) {
	now := time.Now()
	kept, gone := notice.Notice{Source: "kept", Raised: now}, notice.Notice{Source: "gone", Reason: "a\nb", Raised: now}
	renewed := notice.Notice{Source: "renewed", Reason: "again", Raised: now.Add(time.Second)}
	var got []string
	for _, event := range noticeEvents([]notice.Notice{kept, gone, {Source: "renewed", Raised: now}}, []notice.Notice{kept, renewed}, now) {
		got = append(got, event.Reason+": "+event.Message)
	}
	assert.Equal(t, []string{"NodeNotice: Warning from renewed: again", "NodeNoticeEnded: No longer in force, from gone: a b"}, got)
}
