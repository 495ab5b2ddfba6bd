package shim

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

// startRecorder is a fake upstream manager that records the parameters of Start.
// The real Start would run the test binary as a shim.
type startRecorder struct {
	ctrshim.Shim

	params *bootapi.BootstrapParams
}

func (r *startRecorder) Start(_ context.Context, params *bootapi.BootstrapParams) (*bootapi.BootstrapResult, error) {
	r.params = params
	return &bootapi.BootstrapResult{Version: 3, Protocol: "ttrpc", Address: "unix:///s"}, nil
}

func TestStartAcceptsTheInputOfEveryContainerdVersion(t *testing.T) {
	args := strings.Fields("-namespace k8s.io -address /c.sock -publish-binary /bin/containerd -id start -debug start")
	flags, isStart := parseStartFlags(args)
	require.True(t, isStart)
	_, isStart = parseStartFlags(strings.Fields("-namespace k8s.io -id start delete"))
	require.False(t, isStart)

	for name, options := range map[string]proto.Message{
		"runc's options":  &runcoptions.Options{SystemdCgroup: true, BinaryName: "crun"},
		"generic options": &runtimeoptions.Options{ConfigBody: []byte("SystemdCgroup = true\nBinaryName = 'crun'")},
	} {
		packed, err := typeurl.MarshalAnyToProto(options)
		require.NoError(t, err)
		bootstrap := &bootapi.BootstrapParams{InstanceID: "start", Namespace: "k8s.io", ContainerdGrpcAddress: "/c.sock"}
		require.NoError(t, bootstrap.AddExtension(packed))
		for version, message := range map[int]proto.Message{2: packed, 3: bootstrap} {
			t.Run(fmt.Sprint(name, " for version ", version), func(t *testing.T) {
				t.Chdir(t.TempDir())
				input, err := proto.Marshal(message)
				require.NoError(t, err)
				var upstream startRecorder
				var reply strings.Builder
				require.NoError(t, start(t.Context(), &upstream, flags, bytes.NewReader(input), &reply))

				wantReply := fmt.Sprintf(`{"version": %d, "protocol": "ttrpc", "address": "unix:///s"}`, version)
				assert.JSONEq(t, wantReply, reply.String())
				address, err := os.ReadFile("address")
				require.NoError(t, err)
				assert.Equal(t, "unix:///s", string(address))
				assert.Equal(t, "/c.sock", upstream.params.GetContainerdGrpcAddress())
				var got runcoptions.Options
				_, err = upstream.params.FindExtension(&got)
				require.NoError(t, err)
				assert.True(t, got.GetSystemdCgroup())
				assert.Equal(t, "crun", got.GetBinaryName())
			})
		}
	}
}

func TestBootstrapParamsAcceptsEmptyInput(t *testing.T) {
	params, _, err := bootstrapParams(startFlags{namespace: "default", id: "c"}, nil)
	require.NoError(t, err)
	assert.Equal(t, "c", params.GetInstanceID())
	assert.Empty(t, params.GetExtensions())
}
