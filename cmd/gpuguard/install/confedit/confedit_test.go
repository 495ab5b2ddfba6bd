package confedit

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// sampleFiles are valid TOML files in the forms that editors and people write.
var sampleFiles = map[string]string{
	"empty":                  "",
	"plain":                  "# mine\n[fence]\nmode = 'enforce' # for now\n\n[log]\nlevel = 'warn'\n",
	"CRLF":                   "[fence]\r\nmode = 'enforce'\r\n",
	"BOM":                    "\uFEFF[fence]\nmode = 'enforce'\n",
	"BOM, dotted":            "\uFEFFfence.mode = 'enforce'\nfence.exempt_namespaces = []\n",
	"no final newline":       "[log]\nlevel = 'warn'\n[fence]",
	"no newline after a key": "[fence]\r\nmode = 'enforce'",
	"indented, quoted":       "  [ \"fence\" ] # the fence\n    'mode' = \"\"\"\nenforce\"\"\"\n",
	"a table in a string":    "[log]\nlevel = '''\n[fence]\nmode = 1\n'''\n",
}

func TestSetTakesEffectAndUndoRestoresEveryByte(t *testing.T) {
	for name, text := range sampleFiles {
		t.Run(name, func(t *testing.T) {
			edited, err := Set(text, Key{"fence", "mode"}, `"audit"`)
			require.NoError(t, err)
			edited = Append(edited, "[other]\nkey = 1")

			var got struct {
				Fence struct{ Mode string }
				Other struct{ Key int }
			}
			require.NoError(t, DecodeTOML(edited, &got), edited)
			assert.Equal(t, "audit", got.Fence.Mode)
			assert.Equal(t, 1, got.Other.Key)
			if strings.Contains(text, "\r\n") {
				assert.Equal(t, strings.Count(edited, "\n"), strings.Count(edited, "\r\n"))
			}

			undone, err := Undo(edited)
			require.NoError(t, err)
			assert.Equal(t, text, undone)
		})
	}
}

func TestUndoKeepsLaterEdits(t *testing.T) {
	undone, err := Undo("top = 1\n" + Append("a = 1", "b = 2") + "c = 3\n")
	require.NoError(t, err)
	assert.Equal(t, "top = 1\na = 1\nc = 3\n", undone)

	created := Append(NewFile("version = 3"), "b = 2")
	undone, _ = Undo(created)
	assert.True(t, IsNewFile(undone))
	undone, _ = Undo(created + "[mine]\n")
	assert.False(t, IsNewFile(undone))
	assert.Regexp(t, `^version = 3 #.*\n\[mine\]\n$`, undone)
}

func TestUndoRefusesABlockWithAMissingMarker(t *testing.T) {
	block := Append("", "b = 2")
	withoutEnd := strings.Replace(block, endMarker, "mine = 1", 1)
	withoutBegin := strings.Replace(block, beginMarker, "#", 1)
	for _, text := range []string{withoutEnd, withoutEnd + block, withoutBegin} {
		_, err := Undo(text)
		assert.ErrorContains(t, err, "has lost its")
	}
}

func TestDeleteRemovesATableAndItsSubtables(t *testing.T) {
	const text = "[a.\"b.c\".keep]\nx = 1\n" +
		"  [a.'b.c'.gone]\n  list = [\n 1,\n ]\n" +
		"# mine\n" +
		"  [a.\"b.c\".gone.options]\n y = 2\n" +
		"[a.\"b.c\".gone-not]\n"
	got, err := Delete(text, Key{"a", "b.c", "gone"})
	require.NoError(t, err)
	assert.Equal(t, "[a.\"b.c\".keep]\nx = 1\n# mine\n[a.\"b.c\".gone-not]\n", got)

	_, err = Delete("\n[a", Key{"a"})
	assert.ErrorContains(t, err, "line 2")
}

func FuzzSetIsUndone(f *testing.F) {
	for _, text := range sampleFiles {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		edited, err := Set(text, Key{"fence", "mode"}, `"audit"`)
		if err != nil || strings.Contains(text, "gpuguard") {
			return
		}
		undone, err := Undo(edited)
		require.NoError(t, err)
		assert.Equal(t, text, undone)
	})
}
