package inject

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

func TestWithOwnHook(t *testing.T) {
	toolkits := cdispecs.ContainerEdits{
		Mounts: []*cdispecs.Mount{{ContainerPath: "/usr/lib64/libcuda.so.580"}, {ContainerPath: "/usr/bin/nvidia-smi"}},
		Hooks: []*cdispecs.Hook{
			{Args: []string{"nvidia-cdi-hook", "create-symlinks", "--link", "libcuda.so.1::/usr/lib64/libcuda.so"}},
			{Args: []string{"nvidia-cdi-hook", "update-ldcache", "--folder", "/usr/lib64"}},
		},
	}
	// The kit of a nested Docker is made from edits that already have the hook.
	edits := WithOwnHook(WithOwnHook(toolkits, "/host/hook"), "/hook")
	require.Len(t, edits.Hooks, 1)
	assert.Equal(t, []string{"/hook", "link-driver", "--library=/usr/lib64/libcuda.so.580", "--link=libcuda.so.1::/usr/lib64/libcuda.so"}, edits.Hooks[0].Args)
	assert.NotEmpty(t, edits.Hooks[0].Env, "it would inherit the image's")
	assert.Len(t, toolkits.Hooks, 2)
}
