package confedit

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Blocks go into YAML and lists of flags too, so the text may be anything.
func FuzzBlocksAreUndone(f *testing.F) {
	for _, text := range files {
		f.Add(text, "mode")
	}
	f.Add("--v=2\n--image-service-endpoint=/old.sock", "--image")
	f.Add("a: 1\r", "b")
	f.Fuzz(func(t *testing.T, text, displaced string) {
		if strings.Contains(text, "gpuguard") {
			return
		}
		edited := Append(Displace(text, func(line string) bool { return strings.HasPrefix(line, displaced) }), "a: 2")
		assert.True(t, HasBlock(edited))
		undone, err := Undo(Append(edited, "b: 3"))
		require.NoError(t, err)
		assert.Equal(t, text, undone)
	})
}

func FuzzDeleteLeavesTheRest(f *testing.F) {
	for _, text := range files {
		f.Add(text)
	}
	f.Add("fence = {a = [\n1,\n]}\n[[log]]\nfence = 1\n")
	f.Fuzz(func(t *testing.T, text string) {
		want, got := map[string]any{}, map[string]any{}
		edited, err := Delete(text, Key{"fence"})
		if DecodeTOML(text, &want) != nil {
			require.Error(t, err)
			return
		}
		require.NoError(t, err)
		require.NoError(t, DecodeTOML(edited, &got))
		delete(want, "fence")
		// In print, nan equals itself.
		assert.Equal(t, fmt.Sprint(want), fmt.Sprint(got))
	})
}
