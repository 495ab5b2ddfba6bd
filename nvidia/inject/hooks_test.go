package inject

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

func TestReplaceHooks(t *testing.T) {
	toolkitEdits := cdispecs.ContainerEdits{
		Mounts: []*cdispecs.Mount{{ContainerPath: "/usr/lib64/libcuda.so.580"}, {ContainerPath: "/usr/bin/nvidia-smi"}},
		Hooks: []*cdispecs.Hook{
			{Args: []string{"nvidia-cdi-hook", "create-symlinks", "--link", "libcuda.so.1::/usr/lib64/libcuda.so"}},
			{Args: []string{"nvidia-cdi-hook", "update-ldcache", "--folder", "/usr/lib64"}},
		},
	}
	// The CDI spec for a nested Docker daemon is built from edits whose hooks were already replaced.
	hostEdits := ReplaceHooks(toolkitEdits, "/host/hook")
	edits := ReplaceHooks(hostEdits, "/hook")

	require.Len(t, edits.Hooks, 1)
	wantArgs := []string{
		"/hook", "link-driver", "--library=/usr/lib64/libcuda.so.580", "--link=libcuda.so.1::/usr/lib64/libcuda.so",
	}
	assert.Equal(t, wantArgs, edits.Hooks[0].Args)
	assert.NotEmpty(t, edits.Hooks[0].Env, "a hook with no environment inherits the image's environment")
	assert.Len(t, toolkitEdits.Hooks, 2)
}
