package source

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
)

func TestWatchAWS(t *testing.T) {
	t.Parallel()
	server := cloud.AWS(t)
	server.Set(cloud.AWSAutoscaling, "InService")
	w := startWatcher(t, config.CloudAWS, server)
	w.waitPolled(cloud.AWSSpot)
	w.assertNoNotices()
	assert.Equal(t, 1, countRequests(server, "api/token"))

	deadline := time.Now().Add(2 * time.Minute).Truncate(time.Second).UTC()
	server.Set(cloud.AWSToken, "the old one has expired")
	server.Set(cloud.AWSSpot, cloud.SpotAction(deadline))
	server.Set(cloud.AWSRebalance, `{"noticeTime": "2026-10-27T08:22:00Z"}`)
	server.Set(cloud.AWSAutoscaling, "Terminated\n")
	server.Set(cloud.AWSScheduled,
		`[{"Code": "instance-stop", "EventId": "e", "NotBefore": "2 Jan 2099 09:00:43 GMT", "State": "active"}]`)
	spot := w.waitRaised("aws-spot")
	assert.Equal(t, deadline, spot.Deadline)
	assert.True(t, w.waitRaised("aws-rebalance").IsWarning())
	assert.True(t, w.waitRaised("aws-autoscaling").Imminent(time.Now().Add(time.Hour)),
		"a lifecycle hook may keep the instance running past the deadline")
	assert.False(t, w.waitRaised("aws-maintenance").Imminent(time.Now()))
	assert.Equal(t, 2, countRequests(server, "api/token"))

	for _, injectError := range []func(){
		func() { server.Set(cloud.AWSSpot, "<html>") },
		func() { server.Fail(http.StatusTooManyRequests) },
	} {
		injectError()
		w.waitPolled(cloud.AWSSpot)
		stored, _ := w.Store.Get("aws-spot")
		assert.Equal(t, spot, stored, "an error must not withdraw the notice")
	}
	server.Fail(0)
	server.Set(cloud.AWSSpot, "")
	w.waitWithdrawn("aws-spot")
}

func TestParseAWSScheduledEvents(t *testing.T) {
	bootTime := time.Date(2026, 6, 10, 0, 0, 0, 0, time.UTC)
	scheduled := func(id, code, state, day string) string {
		return fmt.Sprintf(`{"EventId": %q, "Code": %q, "State": %q, "NotBefore": "%s Jun 2026 09:00:00 GMT"}`,
			id, code, state, day)
	}
	// The key is the ID of the expected event, or "" for no event.
	for wantID, events := range map[string][]string{
		"": {
			scheduled("a", "instance-stop", "canceled", "20"),
			scheduled("b", "instance-stop", "completed", "20"),
			scheduled("c", "system-reboot", "active", "9"),
		},
		"earliest": {
			scheduled("a", "instance-stop", "active", "21"),
			scheduled("earliest", "system-reboot", "active", "20"),
		},
		"overdue": {
			scheduled("expired", "instance-stop", "active", "1"),
			scheduled("overdue", "instance-retirement", "active", "09"),
		},
		"readable": {
			scheduled("a", "instance-stop", "active", "soon"),
			scheduled("readable", "system-maintenance", "active", "20"),
		},
	} {
		e, err := parseAWSScheduledEvents("["+strings.Join(events, ",")+"]", bootTime, bootTime)
		require.NoError(t, err)
		if wantID == "" {
			assert.Nil(t, e)
		} else if assert.NotNil(t, e, wantID) {
			assert.Equal(t, wantID, e.id)
		}
	}
}
