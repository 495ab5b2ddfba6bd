package kubelet

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

// The fuzz tests use their input only inside the value of a fixed flag. If the input could become
// a flag itself, --config could make a test read any file on the host.

// slowExponent matches a long exponent. Kubernetes' quantity parser is very slow to compute such a power of ten.
var slowExponent = regexp.MustCompile(`[eE][-+]?\d{4}`)

func FuzzThresholdsSurviveAJSONRoundTrip(f *testing.F) {
	for _, flag := range []string{
		"memory.available<100Mi,nodefs.available<10%",
		"imagefs.available < 1.5G,",
		"nodefs.inodesFree<100%",
		"a<lots",
		"a<-1",
		"a<8Ei",
		"a<9007199254740993",
	} {
		f.Add(flag)
	}
	f.Fuzz(func(t *testing.T, flag string) {
		if slowExponent.MatchString(flag) {
			return
		}
		k, err := fromArgs([]string{"--eviction-hard=" + strings.ToValidUTF8(flag, "")}, "/")
		if err != nil {
			assert.ErrorContains(t, err, "kubelet's threshold for ")
			assert.Equal(t, eviction.DefaultNodeConfig(), k.NodeConfig)
			return
		}
		// If the shims cannot parse one level, they lose the whole node config.
		published, err := json.Marshal(k.NodeConfig)
		require.NoError(t, err)
		var loaded eviction.NodeConfig
		require.NoError(t, json.Unmarshal(published, &loaded))
		assert.Equal(t, k.NodeConfig, loaded)
	})
}

// plainWord matches text that neither systemd nor MicroK8s would split, unquote or expand.
var plainWord = regexp.MustCompile(`^[^\s\pZ\pC"'$;\x{FFFD}]+$`)

func FuzzNodeNameIsReadFromEveryDistribution(f *testing.F) {
	f.Add("node-1.example.com", " --hostname-override=old")
	f.Add("a=b,c#d", `"${SNAP_DATA}'`)
	f.Fuzz(func(t *testing.T, name, comment string) {
		if !plainWord.MatchString(name) || strings.Contains(comment, "\n") {
			return
		}
		dir := t.TempDir()
		flag := "hostname-override=" + name
		quoted, err := json.Marshal(flag)
		require.NoError(t, err)
		writeFiles(t, dir, map[string]string{
			"args":     `--hostname-override "` + name + "\"\n #" + comment,
			"k3s.yaml": "kubelet-arg: " + string(quoted),
		})
		execStart := "{ path=/k3s ; argv[]=/k3s server --data-dir " + dir + " --kubelet-arg " + flag + " ; ignore_errors=no }\n"

		check := func(k Kubelet, err error) {
			require.NoError(t, err)
			assert.Equal(t, name, k.NodeName)
		}
		check(fromArgs([]string{"--unknown", "--" + flag}, dir))
		check(FromArgsFile(dir+"/args", func(string) string { return "" }))
		check(FromK3sFile(dir+"/k3s.yaml", dir))
		check(fromK3s(parseExecStart(execStart), dir+"/absent"))
	})
}
