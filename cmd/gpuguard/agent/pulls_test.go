package agent

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/storage/api"
)

func TestHasSizedPullThatFits(t *testing.T) {
	status := func(reserved int64, pulls ...api.Pull) api.Status {
		return api.Status{Pulls: pulls, Filesystems: []api.Filesystem{{Bytes: api.Space{Free: 100, Reserved: reserved, Threshold: 20}}}}
	}
	assert.True(t, hasSizedPullThatFits(status(70, api.Pull{Download: 70})))
	assert.False(t, hasSizedPullThatFits(status(90, api.Pull{Download: 90})), "too large")
	assert.False(t, hasSizedPullThatFits(status(0, api.Pull{})), "not sized")
	assert.False(t, hasSizedPullThatFits(status(70, api.Pull{Download: 70, IdleSeconds: 30})), "stalled")
	assert.False(t, hasSizedPullThatFits(status(0)), "no pull")
}
