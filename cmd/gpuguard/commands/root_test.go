package commands

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/api"
)

func scratch(t *testing.T) nodePaths {
	t.Helper()
	dir := t.TempDir()
	return nodePaths{
		config:      &config.Source{Path: filepath.Join(dir, "config.toml"), LastGoodPath: filepath.Join(dir, "copy.toml")},
		journal:     filepath.Join(dir, "journal"),
		notices:     filepath.Join(dir, "notices"),
		shimSockets: filepath.Join(dir, "shims"),
	}
}

func run(t *testing.T, at nodePaths, args ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	root := newRoot(at)
	root.Writer, root.ErrWriter = &out, &out
	err := root.Run(t.Context(), append([]string{"gpuguard"}, args...))
	return out.String(), err
}

func succeed(t *testing.T, at nodePaths, args ...string) string {
	t.Helper()
	out, err := run(t, at, args...)
	require.NoError(t, err)
	return out
}

func TestWhy(t *testing.T) {
	at := scratch(t)
	assert.JSONEq(t, "[]", succeed(t, at, "why", "-o", "json"))
	require.NoError(t, journal.Journal(at.journal).Append(journal.Entry{
		Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Kind: journal.KindCause, Cause: journal.CauseDiskPressure,
		Pod: workload.Pod{Namespace: "ml", Name: "train", UID: "u"}, Container: "main", Message: "a\x1b[2Jb\nc",
	}))

	assert.Equal(t, "ml/train: the node ran low on disk\n  2026-01-02T03:04:05.000Z  main  a [2Jb c\n", succeed(t, at, "why", "ml/train"))
	assert.Contains(t, succeed(t, at, "why"), "ml/train  the node ran low on disk\n")
	assert.Contains(t, succeed(t, at, "why", "ml/train", "--output", "json"), `"cause": "disk-pressure"`)
	_, err := run(t, at, "why", "train")
	require.ErrorContains(t, err, `no record of "default/train"`)
}

func TestNotify(t *testing.T) {
	at := scratch(t)
	assert.Contains(t, succeed(t, at, "notify", "--reason", "spot", "--in", "60", "-o", "json"), `"signalled": 0`)
	notices, err := notice.Store(at.notices).List()
	require.NoError(t, err)
	require.Len(t, notices, 1)
	assert.Equal(t, time.Minute, notices[0].Deadline.Sub(notices[0].Raised))

	assert.Equal(t, "Notice withdrawn.\n", succeed(t, at, "notify", "--cancel"))
	assert.Equal(t, "There was no notice to withdraw.\n", succeed(t, at, "notify", "--cancel"))
}

func TestConfigCheck(t *testing.T) {
	at := scratch(t)
	assert.Contains(t, succeed(t, at, "config", "check"), "max_hold = '1m30s'")
	require.NoError(t, os.WriteFile(at.config.LastGoodPath, []byte("checkpoint.max_hold = 5"), 0o600))
	require.NoError(t, os.WriteFile(at.config.Path, []byte("\n[fense]"), 0o600))
	out, err := run(t, at, "config", "check", "-o", "json")
	require.ErrorContains(t, err, `config.toml: line 2: unknown key "fense"`)
	assert.Contains(t, out, `"max_hold": "5s"`)
}

func TestBadUsageChangesNothing(t *testing.T) {
	at := scratch(t)
	for args, want := range map[string]string{
		"notify":                                               "give --reason and one of --in and --warning",
		"notify --reason x":                                    "give --reason and one of --in and --warning",
		"notify --reason x --in 5 --warning":                   "give --reason and one of --in and --warning",
		"notify --reason x --in soon":                          `--in: "soon" is not a duration`,
		"notify --reason spot reclaim --in 5":                  `unexpected argument "reclaim"`,
		"notify --cancel --in 5":                               "--cancel goes with neither",
		"notify --in 5 --reason " + long:                       "longer than 512 bytes",
		"why --output yaml":                                    "neither text nor json",
		"why --verbose":                                        "see gpuguard why --help",
		"config check /does/not/exist/gpuguard.toml":           "no such file",
		"install --without fence,gate":                         `"gate" is not one of`,
		"install --without fence,reserve --without checkpoint": "leaves no job",
		"install --mode off":                                   "neither audit nor enforce",
		"install --offline --restart":                          "does not go with --restart",
		"install --print --restart":                            "does not go with --restart",
		"install --print --mode audit":                         "does not go with --mode",
		"install --print --set reserve.margin=2%":              "does not go with --set",
		"install --print --distribution talos":                 `"talos" is not one of`,
		"uninstall --timeout soon":                             `--timeout: "soon"`,
		"uninstall now":                                        `unexpected argument "now"`,
		"whyy":                                                 `unknown command "whyy"`,
	} {
		_, err := run(t, at, strings.Fields(args)...)
		assert.ErrorContains(t, err, want)
	}
	assert.NoDirExists(t, at.notices)
}

var long = strings.Repeat("x", notice.MaxReasonLength+1)

func TestTheBarKeepsItsWidth(t *testing.T) {
	for want, room := range map[[5]int]api.Space{
		{30, 0, 6, 12, 12}: {Capacity: 100, Free: 50, Reserved: 10, Threshold: 15, Margin: 5},
		{48, 6, 0, 0, 6}:   {Capacity: 100, Free: 10, Threshold: 20},
		{30, 0, 30, 0, 0}:  {Capacity: 100, Free: 50, Reserved: 500, Threshold: 20},
		{0, 30, 0, 0, 30}:  {Capacity: 100, Free: 50, Threshold: 500},
	} {
		var drawn strings.Builder
		for i, mark := range []string{"#", "!", "+", ".", "_"} {
			drawn.WriteString(strings.Repeat(mark, want[i]))
		}
		assert.Equal(t, "["+drawn.String()+"]", usageBar(room, false))
	}
}
