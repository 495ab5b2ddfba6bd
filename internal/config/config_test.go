package config

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/units"
)

const sample = `# A comment.
[fence]
exempt_namespaces = [
  "monitoring",
]

[reserve]
floor = "10Gi"

[checkpoint]
max_hold = 60

[checkpoint.defaults]
checkpoint-signal = "usr1"
checkpoint-timeout = 45
`

func TestParseAcceptsCommonFileVariations(t *testing.T) {
	for name, text := range map[string]string{
		"clean":            sample,
		"CRLF and a BOM":   "\uFEFF" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"no final newline": strings.TrimSpace(sample),
		"quoted number":    strings.Replace(sample, "60", `"60"`, 1),
		"with a unit":      strings.Replace(sample, "60", `"1m"`, 1),
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := Parse([]byte(text))
			require.NoError(t, err)
			assert.Equal(t, []string{"monitoring"}, cfg.Fence.ExemptNamespaces)
			assert.Equal(t, &units.Amount{Absolute: 10 << 30}, cfg.Reserve.Floor)
			assert.Equal(t, time.Minute, cfg.Checkpoint.MaxHold.Duration)
			assert.Equal(t, Enforce, cfg.Fence.Mode, "a setting that is not in the file keeps its default")
			defaults, err := cfg.Checkpoint.Annotations()
			require.NoError(t, err)
			assert.Equal(t, syscall.SIGUSR1, defaults.Checkpoint.Signal)
			assert.Equal(t, 45*time.Second, defaults.Checkpoint.Timeout)
		})
	}
}

func TestParseErrorHasTheLineNumber(t *testing.T) {
	for _, tc := range []struct{ good, bad, want string }{
		{"[reserve]", "[reserv]", `line 7: unknown key "reserv"`},
		{"floor", "flor", `line 8: unknown key "reserve.flor"`},
		{`"10Gi"`, `"ten"`, `line 8: "ten" is not a size`},
		{`"10Gi"`, `10Gi`, "line 8: "},
		{`floor = "10Gi"`, `mode = "on"`, `line 8: reserve.mode: "on" is not one of`},
		{`floor = "10Gi"`, `mode = true`, "line 8: "},
		{"60", "-60", `line 11: "-60" is not a duration`},
		{"60", "60\nmax_hold = 70", "line 12: "},
		{`"usr1"`, `"usr3"`, `line 14: checkpoint.defaults: "checkpoint-signal": "usr3" is not a signal`},
		{"checkpoint-timeout", "gpus", "line 15: checkpoint.defaults: gpus is not a checkpoint annotation"},
		{"[reserve]", "[notices]\ncloud = 'gce'\n[reserve]", `line 8: notices.cloud: "gce" is not one of`},
		{
			"[reserve]", "[notices]\nendpoint = 'localhost:80'\n[reserve]",
			`line 8: notices.endpoint: "localhost:80" is not an address`,
		},
		{"[reserve]", "[notices]\nshutdown_time = 0\n[reserve]", "line 8: notices.shutdown_time: 0s must be more than 0"},
		{"exempt_namespaces", "cdi_spec_dirs", `line 5: fence.cdi_spec_dirs: "monitoring" is not an absolute path`},
	} {
		_, err := Parse([]byte(strings.Replace(sample, tc.good, tc.bad, 1)))
		assert.ErrorContains(t, err, tc.want)
	}
}

func TestParseReadsAMarshalledConfig(t *testing.T) {
	cfg, err := Parse([]byte(sample))
	require.NoError(t, err)
	printed, err := toml.Marshal(cfg)
	require.NoError(t, err)
	reparsed, err := Parse(printed)
	require.NoError(t, err)
	assert.Equal(t, cfg, reparsed)
}

func TestParseReserveSection(t *testing.T) {
	cfg, err := Parse([]byte("[reserve]\nupstream = 'unix:///run/soci.sock'\nkeep_recent = 90\nfloor_inodes = 5000"))
	require.NoError(t, err)
	assert.Equal(t, "/run/soci.sock", cfg.UpstreamSocket())
	assert.Equal(t, 90*time.Second, cfg.Reserve.KeepRecent.Duration)
	assert.Equal(t, &units.Amount{Absolute: 5000}, cfg.Reserve.FloorInodes)
	assert.Equal(t, Default().Containerd.Address, Default().UpstreamSocket())

	for line, want := range map[string]string{
		"upstream = 'unix:///var/run/gpuguard/gate.sock'": "is the gate's own socket",
		"upstream = 'soci.sock'":                          "is not an absolute path",
		"keep_images = ['cuda[']":                         `reserve.keep_images: "cuda[": syntax error in pattern`,
		"reschedule_attempts = -1":                        "-1",
	} {
		_, err := Parse([]byte("[reserve]\n" + line))
		require.ErrorContains(t, err, "line 2: ")
		require.ErrorContains(t, err, want)
	}
}

func TestParseValidatesTheMetricsAddress(t *testing.T) {
	for address, valid := range map[string]bool{
		"":             true,
		":9479":        true,
		"[::1]:1":      true,
		"localhost:80": true,
		"9479":         false,
		"http://a:1":   false,
		":99999":       false,
	} {
		_, err := Parse([]byte("metrics.address = '" + address + "'"))
		assert.Equal(t, valid, err == nil, "%s: %v", address, err)
	}
}
