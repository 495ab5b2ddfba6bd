package journal

import (
	"encoding/json"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/workload"
)

func messages(entries []Entry) (all []string) {
	for _, entry := range entries {
		all = append(all, entry.Message)
	}
	return all
}

func read(t *testing.T, j Journal) []Entry {
	t.Helper()
	entries, err := j.Read()
	require.NoError(t, err)
	return entries
}

// fill brings the current file to its limit.
func fill(t *testing.T, j Journal) {
	t.Helper()
	require.NoError(t, os.Truncate(j.path(currentName), maxFileSize))
}

func TestVersion1OpensWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/" + currentName)
	require.NoError(t, err)
	var again strings.Builder
	for _, entry := range read(t, "testdata") {
		require.NoError(t, json.NewEncoder(&again).Encode(entry))
	}
	assert.Equal(t, string(stored), again.String())
}

func TestManyWritersLoseNothing(t *testing.T) {
	j := Journal(t.TempDir())
	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			for range 10 {
				assert.NoError(t, j.Append(Entry{Message: strings.Repeat("x", 10_000)}))
			}
		})
	}
	writers.Wait()
	entries := read(t, j)
	require.Len(t, entries, 80)
	assert.Less(t, len(entries[0].Message), maxMessageSize+10)
}

func TestATornWriteCostsOnlyItsOwnEntry(t *testing.T) {
	j := Journal(t.TempDir())
	require.NoError(t, j.Append(Entry{Message: "before"}))
	require.NoError(t, j.Append(Entry{Message: "torn"}))
	info, err := os.Stat(j.path(currentName))
	require.NoError(t, err)
	require.NoError(t, os.Truncate(j.path(currentName), info.Size()-10))
	require.NoError(t, j.Append(Entry{Message: "after"}))
	assert.Equal(t, []string{"before", "after"}, messages(read(t, j)))
}

func TestTheOldestEntriesGoFirst(t *testing.T) {
	j := Journal(t.TempDir())
	for _, message := range []string{"1", "2", "3"} {
		require.NoError(t, j.Append(Entry{Message: message}))
		fill(t, j)
	}
	assert.Equal(t, []string{"2", "3"}, messages(read(t, j)))
}

func TestTailFollowsARotation(t *testing.T) {
	j := Journal(t.TempDir())
	require.NoError(t, j.Append(Entry{Message: "old"}))
	tail, err := j.Tail()
	require.NoError(t, err)
	defer tail.Close()
	require.NoError(t, j.Append(Entry{Message: "1"}))
	fill(t, j)
	require.NoError(t, j.Append(Entry{Message: "2"}))
	for _, want := range [][]string{{"1", "2"}, nil} {
		entries, err := tail.Next()
		require.NoError(t, err)
		assert.Equal(t, want, messages(entries))
	}
}

func TestQueueKeepsOrder(t *testing.T) {
	queue := &Queue{Journal: Journal(t.TempDir())}
	var want []string
	for i := range 20 {
		want = append(want, strconv.Itoa(i))
		queue.Add(t.Context(), Entry{Message: want[i]})
	}
	require.NoError(t, queue.Flush(t.Context()))
	assert.Equal(t, want, messages(read(t, queue.Journal)))
}

func TestASystemLogThatReadsNothingCostsNoEntry(t *testing.T) {
	// A socket's path is short.
	t.Chdir(t.TempDir())
	socket, err := net.ListenPacket("unixgram", "log")
	require.NoError(t, err)
	defer socket.Close()
	queue := &Queue{Journal: "journal", Syslog: "log"}
	queue.Add(t.Context(), Entry{Message: "two\nlines"})
	require.NoError(t, queue.Flush(t.Context()))
	line := make([]byte, 1024)
	n, _, err := socket.ReadFrom(line)
	require.NoError(t, err)
	assert.Regexp(t, `^<29>\w+ +\d+ [\d:]+ gpuguard: \{"version":1,.*"message":"two\\nlines"\}\n$`, string(line[:n]))

	for err == nil {
		err = writeSyslog(t.Context(), "log", Entry{})
	}
	queue.Add(t.Context(), Entry{Message: "kept"})
	require.NoError(t, queue.Flush(t.Context()))
	assert.Len(t, read(t, queue.Journal), 2)
}

func TestTheCauseOfAReport(t *testing.T) {
	at := func(seconds int64, kind Kind, cause Cause) Entry {
		return Entry{Time: time.Unix(seconds, 0), Kind: kind, Cause: cause}
	}
	for name, c := range map[string]struct {
		timeline []Entry
		cause    Cause
		inferred bool
	}{
		"evidence alone":                  {[]Entry{at(0, KindStop, CauseDiskPressure), at(2, KindExit, "")}, CauseDiskPressure, true},
		"no evidence":                     {[]Entry{at(0, KindStop, CauseUnknown)}, CauseUnknown, false},
		"deleted under pressure":          {[]Entry{at(0, KindStop, CauseDiskPressure), at(1, KindCause, CauseDeletion), at(2, KindStop, CauseDiskPressure)}, CauseDeletion, false},
		"deleted after a notice":          {[]Entry{at(0, KindNotice, CauseNotice), at(9, KindCause, CauseDeletion)}, CauseNotice, false},
		"a withdrawn notice":              {[]Entry{at(0, KindNotice, CauseNotice), at(5, KindNoticeEnded, ""), at(9, KindExit, CauseOwnExit)}, CauseOwnExit, false},
		"finished in spite of a notice":   {[]Entry{at(0, KindNotice, CauseNotice), at(9, KindExit, CauseOwnExit)}, CauseOwnExit, false},
		"an uploader's exit after a save": {[]Entry{at(0, KindNotice, CauseNotice), {Time: time.Unix(1, 0), Signalled: []Process{{}}}, at(9, KindExit, CauseOwnExit)}, CauseNotice, false},
		"drained after a cloud's notice":  {[]Entry{{Time: time.Unix(0, 0), Kind: KindNotice, Cause: CauseNotice, Detail: DetailCloudPreemption}, at(9, KindCause, CauseDisruption)}, CauseNotice, false},
		"a notice that had ended a job":   {[]Entry{at(0, KindNotice, CauseNotice), {Time: time.Unix(1, 0), Signalled: []Process{{}}}, at(2, KindExit, ""), at(9, KindNoticeEnded, "")}, CauseNotice, false},
		"a notice that came and went":     {[]Entry{at(0, KindOOM, CauseOOM), at(1, KindNotice, CauseNotice), at(9, KindNoticeEnded, "")}, CauseOOM, false},
		"stopped at a far deadline":       {[]Entry{{Time: time.Unix(0, 0), Kind: KindNotice, Cause: CauseNotice, Deadline: time.Unix(600, 0)}, at(610, KindStop, CauseUnknown)}, CauseNotice, false},
		"a probe":                         {[]Entry{at(0, KindStop, CauseUnknown), at(3, KindCause, CauseProbeFailure)}, CauseProbeFailure, true},
		"an OOM kill's exit":              {[]Entry{at(0, KindOOM, CauseOOM), at(0, KindExit, CauseUnknown)}, CauseOOM, false},
		"an old OOM kill":                 {[]Entry{at(0, KindOOM, CauseOOM), at(3600, KindCause, CauseDeletion)}, CauseDeletion, false},
	} {
		report := Reports(c.timeline)[0]
		assert.Equal(t, c.cause, report.Cause, name)
		assert.Equal(t, c.inferred, report.Inferred, name)
	}
}

func TestARecreatedPodHasItsOwnReport(t *testing.T) {
	reports := Reports([]Entry{
		{Time: time.Unix(2, 0), Pod: workload.Pod{Name: "a", UID: "new"}},
		{Time: time.Unix(1, 0), Pod: workload.Pod{Name: "a", UID: "old"}},
	})
	require.Len(t, reports, 2)
	assert.Equal(t, "new", reports[1].Pod.UID)
}
