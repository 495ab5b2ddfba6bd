package journal

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestReportsChoosesTheCause(t *testing.T) {
	at := func(seconds int64, kind Kind, cause Cause) Entry {
		return Entry{Time: time.Unix(seconds, 0), Kind: kind, Cause: cause}
	}
	notice := at(0, KindNotice, CauseNotice)
	signalled := Entry{Time: time.Unix(1, 0), Signalled: []Process{{}}}

	for name, tc := range map[string]struct {
		timeline []Entry
		cause    Cause
		inferred bool
	}{
		"stopped under disk pressure": {
			timeline: []Entry{at(0, KindStop, CauseDiskPressure), at(2, KindExit, "")},
			cause:    CauseDiskPressure,
			inferred: true,
		},
		"stopped for an unknown cause": {
			timeline: []Entry{at(0, KindStop, CauseUnknown)},
			cause:    CauseUnknown,
		},
		"deleted under disk pressure": {
			timeline: []Entry{
				at(0, KindStop, CauseDiskPressure),
				at(1, KindCause, CauseDeletion),
				at(2, KindStop, CauseDiskPressure),
			},
			cause: CauseDeletion,
		},
		"deleted after a notice": {
			timeline: []Entry{notice, at(9, KindCause, CauseDeletion)},
			cause:    CauseNotice,
		},
		"exited after a notice was withdrawn": {
			timeline: []Entry{notice, at(5, KindNoticeEnded, ""), at(9, KindExit, CauseOwnExit)},
			cause:    CauseOwnExit,
		},
		"exited after a notice that had no effect": {
			timeline: []Entry{notice, at(9, KindExit, CauseOwnExit)},
			cause:    CauseOwnExit,
		},
		"a container, such as an uploader, exited after the checkpoint signal": {
			timeline: []Entry{notice, signalled, at(9, KindExit, CauseOwnExit)},
			cause:    CauseNotice,
		},
		"drained after a cloud's notice": {
			timeline: []Entry{
				{Time: time.Unix(0, 0), Kind: KindNotice, Cause: CauseNotice, Detail: DetailCloudPreemption},
				at(9, KindCause, CauseDisruption),
			},
			cause: CauseNotice,
		},
		"a notice ended after it had made the workload exit": {
			timeline: []Entry{notice, signalled, at(2, KindExit, ""), at(9, KindNoticeEnded, "")},
			cause:    CauseNotice,
		},
		"a notice started and ended after an OOM kill": {
			timeline: []Entry{at(0, KindOOM, CauseOOM), at(1, KindNotice, CauseNotice), at(9, KindNoticeEnded, "")},
			cause:    CauseOOM,
		},
		"stopped long after a notice, but soon after its deadline": {
			timeline: []Entry{
				{Time: time.Unix(0, 0), Kind: KindNotice, Cause: CauseNotice, Deadline: time.Unix(600, 0)},
				at(610, KindStop, CauseUnknown),
			},
			cause: CauseNotice,
		},
		"stopped after a failed probe": {
			timeline: []Entry{at(0, KindStop, CauseUnknown), at(3, KindCause, CauseProbeFailure)},
			cause:    CauseProbeFailure,
			inferred: true,
		},
		"exited after an OOM kill": {
			timeline: []Entry{at(0, KindOOM, CauseOOM), at(0, KindExit, CauseUnknown)},
			cause:    CauseOOM,
		},
		"deleted long after an OOM kill": {
			timeline: []Entry{at(0, KindOOM, CauseOOM), at(3600, KindCause, CauseDeletion)},
			cause:    CauseDeletion,
		},
	} {
		report := Reports(tc.timeline)[0]
		assert.Equal(t, tc.cause, report.Cause, name)
		assert.Equal(t, tc.inferred, report.Inferred, name)
	}
}

func TestReportsSeparatesARecreatedPod(t *testing.T) {
	reports := Reports([]Entry{
		{Time: time.Unix(2, 0), Pod: workload.Pod{Name: "a", UID: "new"}},
		{Time: time.Unix(1, 0), Pod: workload.Pod{Name: "a", UID: "old"}},
	})
	require.Len(t, reports, 2)
	assert.Equal(t, "new", reports[1].Pod.UID)
}

func TestReportsOfAPodThatOutlivesAContainer(t *testing.T) {
	initExit := Entry{Kind: KindExit, Cause: CauseOwnExit}
	running := Entry{Kind: KindPodRunning}

	report := Reports([]Entry{initExit, running})[0]
	assert.True(t, report.Running)
	assert.Equal(t, CauseUnknown, report.Cause)

	for _, end := range []Entry{initExit, {Kind: KindPodEnded, Cause: CauseOwnExit}, {Kind: KindStop, Cause: CauseUnknown}} {
		report = Reports([]Entry{initExit, running, end})[0]
		assert.False(t, report.Running, end.Kind)
		assert.Equal(t, end.Cause, report.Cause, end.Kind)
	}
}

func TestReportsNamesACauseThatOnlyTheNodeMeasured(t *testing.T) {
	report := Reports([]Entry{
		{Kind: KindStop, Cause: CauseUnknown}, {Kind: KindExplained, Cause: CauseStorageLimit}, {Kind: KindStop, Cause: CauseUnknown},
	})[0]
	assert.Equal(t, CauseStorageLimit, report.Cause)
	assert.True(t, report.Inferred)
}
