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

// tempNodePaths returns paths in a new temporary directory.
func tempNodePaths(t *testing.T) nodePaths {
	t.Helper()
	dir := t.TempDir()
	return nodePaths{
		config: &config.Source{
			Path:         filepath.Join(dir, "config.toml"),
			LastGoodPath: filepath.Join(dir, "copy.toml"),
		},
		journal:     filepath.Join(dir, "journal"),
		notices:     filepath.Join(dir, "notices"),
		shimSockets: filepath.Join(dir, "shims"),
	}
}

// run runs gpuguard with args, and returns its standard output and standard error together.
func run(t *testing.T, node nodePaths, args ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	root := newRoot(node)
	root.Writer = &out
	root.ErrWriter = &out
	err := root.Run(t.Context(), append([]string{"gpuguard"}, args...))
	return out.String(), err
}

func mustRun(t *testing.T, node nodePaths, args ...string) string {
	t.Helper()
	out, err := run(t, node, args...)
	require.NoError(t, err)
	return out
}

func TestWhy(t *testing.T) {
	node := tempNodePaths(t)
	assert.JSONEq(t, "[]", mustRun(t, node, "why", "-o", "json"))
	require.NoError(t, journal.Journal(node.journal).Append(journal.Entry{
		Time:      time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
		Kind:      journal.KindCause,
		Cause:     journal.CauseDiskPressure,
		Pod:       workload.Pod{Namespace: "ml", Name: "train", UID: "u"},
		Container: "main",
		Message:   "a\x1b[2Jb\nc",
	}))

	const timeline = "ml/train: the node ran low on disk\n  2026-01-02T03:04:05.000Z  main  a [2Jb c\n"
	assert.Equal(t, timeline, mustRun(t, node, "why", "ml/train"))
	assert.Contains(t, mustRun(t, node, "why"), "ml/train  the node ran low on disk\n")
	assert.Contains(t, mustRun(t, node, "why", "ml/train", "--output", "json"), `"cause": "disk-pressure"`)
	_, err := run(t, node, "why", "train")
	require.ErrorContains(t, err, `no record of "default/train"`)
}

func TestNotify(t *testing.T) {
	node := tempNodePaths(t)
	assert.Contains(t, mustRun(t, node, "notify", "--reason", "spot", "--in", "60", "-o", "json"), `"signalled": 0`)
	notices, err := notice.Store(node.notices).List()
	require.NoError(t, err)
	require.Len(t, notices, 1)
	assert.Equal(t, time.Minute, notices[0].Deadline.Sub(notices[0].Raised))

	assert.Equal(t, "Notice withdrawn.\n", mustRun(t, node, "notify", "--cancel"))
	assert.Equal(t, "There was no notice to withdraw.\n", mustRun(t, node, "notify", "--cancel"))
}

func TestConfigCheck(t *testing.T) {
	node := tempNodePaths(t)
	assert.Contains(t, mustRun(t, node, "config", "check"), "max_hold = '1m30s'")

	require.NoError(t, os.WriteFile(node.config.LastGoodPath, []byte("checkpoint.max_hold = 5"), 0o600))
	require.NoError(t, os.WriteFile(node.config.Path, []byte("\n[fense]"), 0o600))
	out, err := run(t, node, "config", "check", "-o", "json")
	require.ErrorContains(t, err, `config.toml: line 2: unknown key "fense"`)
	assert.Contains(t, out, `"max_hold": "5s"`)
}

func TestCommandsRejectBadUsageAndChangeNothing(t *testing.T) {
	node := tempNodePaths(t)
	tooLongReason := strings.Repeat("x", notice.MaxReasonLength+1)
	for args, want := range map[string]string{
		"notify":                                               "give --reason and one of --in and --warning",
		"notify --reason x":                                    "give --reason and one of --in and --warning",
		"notify --reason x --in 5 --warning":                   "give --reason and one of --in and --warning",
		"notify --reason x --in soon":                          `--in: "soon" is not a duration`,
		"notify --reason spot reclaim --in 5":                  `unexpected argument "reclaim"`,
		"notify --cancel --in 5":                               "--cancel cannot be used with --in or --warning",
		"notify --in 5 --reason " + tooLongReason:              "longer than 512 bytes",
		"why --output yaml":                                    "neither text nor json",
		"why --verbose":                                        "see gpuguard why --help",
		"config check /does/not/exist/gpuguard.toml":           "no such file",
		"install --without fence,gate":                         `"gate" is not one of`,
		"install --without fence,reserve --without checkpoint": "leaves no feature",
		"install --mode off":                                   "neither audit nor enforce",
		"install --offline --restart":                          "cannot be used with --restart",
		"install --print --restart":                            "cannot be used with --restart",
		"install --print --mode audit":                         "cannot be used with --mode",
		"install --print --set reserve.margin=2%":              "cannot be used with --set",
		"install --print --distribution talos":                 `"talos" is not one of`,
		"uninstall --timeout soon":                             `--timeout: "soon"`,
		"uninstall now":                                        `unexpected argument "now"`,
		"whyy":                                                 `unknown command "whyy"`,
	} {
		_, err := run(t, node, strings.Fields(args)...)
		assert.ErrorContains(t, err, want)
	}
	assert.NoDirExists(t, node.notices)
}

func TestUsageBarKeepsItsWidth(t *testing.T) {
	chars := []string{"#", "!", "+", ".", "_"}
	// Each key says how many times the bar has each of chars.
	for counts, space := range map[[5]int]api.Space{
		{30, 0, 6, 12, 12}: {Capacity: 100, Free: 50, Reserved: 10, Threshold: 15, Margin: 5},
		{48, 6, 0, 0, 6}:   {Capacity: 100, Free: 10, Threshold: 20},
		{30, 0, 30, 0, 0}:  {Capacity: 100, Free: 50, Reserved: 500, Threshold: 20},
		{0, 30, 0, 0, 30}:  {Capacity: 100, Free: 50, Threshold: 500},
	} {
		var want strings.Builder
		for i, char := range chars {
			want.WriteString(strings.Repeat(char, counts[i]))
		}
		assert.Equal(t, "["+want.String()+"]", usageBar(space, palette{}))
	}
}
