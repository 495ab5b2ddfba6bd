package shim

import (
	"bytes"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

// startInputs returns two inputs of "start" with the same options: first the input from a
// containerd older than 2.3, then the input from containerd 2.3 or later.
func startInputs(tb testing.TB, flags startFlags, options proto.Message) (inputs [][]byte) {
	tb.Helper()
	packed, err := typeurl.MarshalAnyToProto(options)
	require.NoError(tb, err)
	bootstrap := &bootapi.BootstrapParams{InstanceID: flags.id, Namespace: flags.namespace}
	require.NoError(tb, bootstrap.AddExtension(packed))
	for _, message := range []proto.Message{packed, bootstrap} {
		input, err := proto.Marshal(message)
		require.NoError(tb, err)
		inputs = append(inputs, input)
	}
	return inputs
}

func FuzzBootstrapParamsAlwaysMatchTheFlags(f *testing.F) {
	flags := startFlags{namespace: "k8s.io", id: "c"}
	for _, input := range startInputs(f, flags, &runcoptions.Options{SystemdCgroup: true, BinaryName: "crun"}) {
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		// Skip generic options: their ConfigPath could make the test read any file on the host.
		if bytes.Contains(input, []byte("runtimeoptions")) {
			return
		}
		params, _, err := bootstrapParams(flags, input)
		if err != nil {
			assert.ErrorContains(t, err, "the input of start")
			return
		}
		assert.Equal(t, flags, startFlags{namespace: params.GetNamespace(), id: params.GetInstanceID()})
	})
}

func FuzzBootstrapParamsTranslateOptionsOfEveryContainerdVersion(f *testing.F) {
	for _, table := range []string{"", "SystemdCgroup = true\nBinaryName = 'crun'", "IoUid = -1", "[Root]\nstate = 1"} {
		f.Add([]byte(table))
	}
	f.Fuzz(func(t *testing.T, table []byte) {
		flags := startFlags{namespace: "k8s.io", id: "c"}
		var got [2]runcoptions.Options
		for i, input := range startInputs(t, flags, &runtimeoptions.Options{ConfigBody: table}) {
			params, _, err := bootstrapParams(flags, input)
			if err != nil {
				assert.ErrorContains(t, err, "the handler's options")
				continue
			}
			// The upstream service panics on options of any type but runc's.
			require.Len(t, params.GetExtensions(), 1)
			options := params.GetExtensions()[0].GetValue()
			require.NoError(t, options.UnmarshalTo(&got[i]))
			assert.Equal(t, got[i].GetBinaryName(), runtimeBinary(options))
		}
		assert.True(t, proto.Equal(&got[0], &got[1]))
	})
}

func FuzzParseStartFlagsNeverTakesAFlagValueAsTheCommand(f *testing.F) {
	f.Add("k8s.io", "start", "/run/containerd/containerd.sock")
	f.Add("--", "-debug", "")
	f.Fuzz(func(t *testing.T, namespace, id, address string) {
		for _, command := range []string{"start", "delete"} {
			flags, isStart := parseStartFlags([]string{
				"-namespace", namespace,
				"-address", address,
				"-publish-binary", "/bin/containerd",
				"-id", id,
				command,
			})
			assert.Equal(t, startFlags{namespace: namespace, id: id, address: address}, flags)
			assert.Equal(t, command == "start", isStart)
		}
	})
}
