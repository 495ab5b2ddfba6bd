package journal

import (
	"os"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzWriteAfterCorruptDataKeepsTheNewEntry(f *testing.F) {
	stored, err := os.ReadFile("testdata/" + currentName)
	require.NoError(f, err)
	f.Add(stored, "asked to stop", false)
	f.Add(stored[:len(stored)-1], "two\nlines", true)
	f.Add(append(stored[:50:50], 0, 0, 0), "a"+strings.Repeat("é", maxMessageSize), false)
	f.Fuzz(func(t *testing.T, corruptData []byte, message string, rotate bool) {
		if !utf8.ValidString(message) {
			return
		}
		j := Journal(t.TempDir())
		tail, err := j.Tail()
		require.NoError(t, err)
		defer tail.Close()
		require.NoError(t, os.WriteFile(j.path(currentName), corruptData, 0o600))
		if rotate {
			require.NoError(t, os.Rename(j.path(currentName), j.path(previousName)))
		}
		file, err := j.write(Entry{Message: message})
		require.NoError(t, err)
		require.NoError(t, file.Close())

		entries := read(t, j)
		followed, err := tail.Next()
		require.NoError(t, err)
		assert.Equal(t, entries, followed)
		require.NotEmpty(t, entries)
		got := entries[len(entries)-1].Message
		if len(message) > maxMessageSize {
			assert.True(t, strings.HasPrefix(message, strings.TrimSuffix(got, "…")), "truncation must not split a character")
			assert.InDelta(t, maxMessageSize, len(got), utf8.UTFMax)
		} else {
			assert.Equal(t, message, got)
		}
	})
}
