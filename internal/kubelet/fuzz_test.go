package kubelet

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

// No target here lets its input become a flag: --config would name any file of the host.

// slowExponent has Kubernetes' parser of quantities work out a power of ten of any length.
var slowExponent = regexp.MustCompile(`[eE][-+]?\d{4}`)

func FuzzThresholdsReachTheShims(f *testing.F) {
	for _, flag := range []string{"memory.available<100Mi,nodefs.available<10%", "imagefs.available < 1.5G,", "nodefs.inodesFree<100%", "a<lots", "a<-1", "a<8Ei", "a<9007199254740993"} {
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
		// One level that cannot be read back costs the shims all of the facts.
		published, err := json.Marshal(k.NodeConfig)
		require.NoError(t, err)
		var loaded eviction.NodeConfig
		require.NoError(t, json.Unmarshal(published, &loaded))
		assert.Equal(t, k.NodeConfig, loaded)
	})
}

// plainWord is what neither systemd nor MicroK8s would split, unquote or expand.
var plainWord = regexp.MustCompile(`^[^\s\pZ\pC"'$;\x{FFFD}]+$`)

func FuzzAFlagIsReadInEachDistributionsForm(f *testing.F) {
	f.Add("node-1.example.com", " --hostname-override=old")
	f.Add("a=b,c#d", `"${SNAP_DATA}'`)
	f.Fuzz(func(t *testing.T, name, comment string) {
		if !plainWord.MatchString(name) || strings.Contains(comment, "\n") {
			return
		}
		dir, flag := t.TempDir(), "hostname-override="+name
		quoted, err := json.Marshal(flag)
		require.NoError(t, err)
		for file, text := range map[string]string{"args": `--hostname-override "` + name + "\"\n #" + comment, "k3s.yaml": "kubelet-arg: " + string(quoted)} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600))
		}
		check := func(k Kubelet, err error) {
			require.NoError(t, err)
			assert.Equal(t, name, k.NodeName)
		}
		check(fromArgs([]string{"--unknown", "--" + flag}, dir))
		check(FromArgsFile(dir+"/args", func(string) string { return "" }))
		check(FromK3sFile(dir+"/k3s.yaml", dir))
		check(fromK3s(parseExecStart("{ path=/k3s ; argv[]=/k3s server --data-dir "+dir+" --kubelet-arg "+flag+" ; ignore_errors=no }\n"), dir+"/absent"))
	})
}
