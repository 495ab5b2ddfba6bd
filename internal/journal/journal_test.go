package journal

import (
	"encoding/json"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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

// fill extends the current file to maxFileSize, so that the next write rotates it.
func fill(t *testing.T, j Journal) {
	t.Helper()
	require.NoError(t, os.Truncate(j.path(currentName), maxFileSize))
}

func TestReadKeepsEveryFieldOfVersion1(t *testing.T) {
	stored, err := os.ReadFile("testdata/" + currentName)
	require.NoError(t, err)
	var reencoded strings.Builder
	for _, entry := range read(t, "testdata") {
		require.NoError(t, json.NewEncoder(&reencoded).Encode(entry))
	}
	assert.Equal(t, string(stored), reencoded.String())
}

func TestAppendFromConcurrentWritersLosesNoEntry(t *testing.T) {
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

func TestAppendAfterAnIncompleteLineLosesOnlyThatLine(t *testing.T) {
	j := Journal(t.TempDir())
	require.NoError(t, j.Append(Entry{Message: "before"}))
	require.NoError(t, j.Append(Entry{Message: "torn"}))
	info, err := os.Stat(j.path(currentName))
	require.NoError(t, err)
	require.NoError(t, os.Truncate(j.path(currentName), info.Size()-10))
	require.NoError(t, j.Append(Entry{Message: "after"}))
	assert.Equal(t, []string{"before", "after"}, messages(read(t, j)))
}

func TestAppendRotatesOutTheOldestEntries(t *testing.T) {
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

func TestQueueStoresEntriesWhileSyslogIsBlocked(t *testing.T) {
	// Use a relative path, because the length of a Unix socket's path is limited.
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

	// Fill the socket's buffer, so that further writes time out.
	for err == nil {
		err = writeSyslog(t.Context(), "log", Entry{})
	}
	queue.Add(t.Context(), Entry{Message: "kept"})
	require.NoError(t, queue.Flush(t.Context()))
	assert.Len(t, read(t, queue.Journal), 2)
}
