package cgroup

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPodParent(t *testing.T) {
	for path, want := range map[string]bool{
		"/kubepods/burstable/pod12-34/abc":                                 true,
		"/kubepods.slice/kubepods-pod12_34.slice/cri-containerd-abc.scope": true,
		"/kubepods/burstable/pod12-345/abc":                                false,
		"/kubepods/burstable/abc":                                          false,
		"/system.slice/abc.scope":                                          false,
	} {
		_, got := Group{Path: path}.PodParent("12-34")
		assert.Equal(t, want, got, path)
	}
	_, got := Group{Path: "/pod/abc"}.PodParent("")
	assert.False(t, got, "a container with no pod")
}
