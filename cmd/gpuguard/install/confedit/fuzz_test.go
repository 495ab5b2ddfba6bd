package confedit

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Blocks are also added to YAML files and to lists of flags, so Undo must work for any text.
func FuzzBlocksAreUndone(f *testing.F) {
	for _, text := range sampleFiles {
		f.Add(text, "mode")
	}
	f.Add("--v=2\n--image-service-endpoint=/old.sock", "--image")
	f.Add("a: 1\r", "b")
	f.Fuzz(func(t *testing.T, text, prefix string) {
		if strings.Contains(text, "gpuguard") {
			return
		}
		edited := CommentOut(text, func(line string) bool { return strings.HasPrefix(line, prefix) })
		edited = Append(edited, "a: 2")
		assert.True(t, HasBlock(edited))
		undone, err := Undo(Append(edited, "b: 3"))
		require.NoError(t, err)
		assert.Equal(t, text, undone)
	})
}

func FuzzDeleteKeepsOtherKeys(f *testing.F) {
	for _, text := range sampleFiles {
		f.Add(text)
	}
	f.Add("fence = {a = [\n1,\n]}\n[[log]]\nfence = 1\n")
	f.Fuzz(func(t *testing.T, text string) {
		want := map[string]any{}
		got := map[string]any{}
		edited, err := Delete(text, Key{"fence"})
		if DecodeTOML(text, &want) != nil {
			require.Error(t, err)
			return
		}
		require.NoError(t, err)
		require.NoError(t, DecodeTOML(edited, &got))
		delete(want, "fence")
		// Compare the printed forms, because a NaN value is not equal to itself.
		assert.Equal(t, fmt.Sprint(want), fmt.Sprint(got))
	})
}
