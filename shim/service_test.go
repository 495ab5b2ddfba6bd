package shim

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestReleaseForgetsAContainerOnTheSecondCall(t *testing.T) {
	const (
		exitCode  uint32 = 7
		otherCode uint32 = 9
	)
	s := &service{containers: map[string]*container{}}
	s.supervisor = checkpoint.NewSupervisor(t.Context(), checkpoint.Env{
		Config: func() config.Checkpoint { return config.Checkpoint{Mode: config.Off} },
	})
	for _, id := range []string{"main", "sidecar"} {
		s.containers[id] = &container{}
		s.supervisor.Add(t.Context(), checkpoint.CreateOptions{Container: workload.Container{ID: id}, Spec: &specs.Spec{}})
		s.supervisor.Exited(id, exitCode)
	}
	// The supervisor repeats the first exit code for as long as it knows the container.
	supervisorKnows := func(id string) bool { return s.supervisor.Exited(id, otherCode) == exitCode }

	s.release("main")
	s.release("sidecar")
	assert.NotNil(t, s.container("main"), "the first call must keep the container")
	assert.True(t, supervisorKnows("main"), "the first call must keep the exit code")

	s.release("main")
	assert.Nil(t, s.container("main"))
	assert.False(t, supervisorKnows("main"))

	// A call for an unknown container does nothing, and calls are counted for each container.
	s.release("main")
	assert.NotNil(t, s.container("sidecar"))
	assert.True(t, supervisorKnows("sidecar"))
}
