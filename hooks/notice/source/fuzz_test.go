package source

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// assertStorable checks that the event can be stored as a notice. An event that
// cannot be stored would block its feed, which is not read again until the write succeeds.
func assertStorable(t *testing.T, e *event) {
	t.Helper()
	_, err := json.Marshal(e.deadline)
	assert.NoError(t, err)
	assert.NotEmpty(t, e.reason)
	assert.NotEmpty(t, e.detail)
}

func FuzzParseAWSSpotResponses(f *testing.F) {
	f.Add(`{"action": "terminate", "time": "2026-06-20T09:00:00Z"}`)
	f.Add(`{"noticeTime": "2026-06-20T09:00:00Z"}`)
	f.Add(`{"action": "stop", "time": "9999-12-31T23:59:59-01:00"}`)
	f.Add(`{"action": "stop", "time": "0000-01-01T00:00:00+01:00"}`)
	f.Add("<html>Bad Gateway</html>")
	f.Fuzz(func(t *testing.T, body string) {
		e, err := parseSpotAction(body)
		if err != nil {
			assert.ErrorContains(t, err, "the spot notice")
		} else {
			assertStorable(t, e)
			assert.False(t, e.deadline.IsZero(), "a spot action must have a deadline")
		}

		e, err = parseRebalanceRecommendation(body)
		if err != nil {
			assert.ErrorContains(t, err, "the rebalance recommendation")
		} else {
			assertStorable(t, e)
			assert.True(t, e.deadline.IsZero() && e.timeLeft == 0, "a rebalance recommendation must be a warning")
		}
	})
}

// No other event, valid or not, may hide the known event unless it is earlier.
func FuzzParseAWSScheduledEvents(f *testing.F) {
	const known = `{"EventId": "known", "Code": "instance-stop", "State": "active", "NotBefore": "20 Jun 2026 09:00:00 GMT"}`
	now := time.Date(2026, 6, 10, 0, 0, 0, 0, time.UTC)
	deadline := time.Date(2026, 6, 20, 9, 0, 0, 0, time.UTC)
	f.Add("system-reboot", "active", "9 Jun 2026 09:00:00 GMT")
	f.Add("instance-retirement", "active", "12 Jun 2026 09:00:00 GMT")
	f.Add("instance-stop", "canceled", "11 Jun 2026 09:00:00 GMT")
	f.Add("instance-stop", "active", "soon")
	f.Fuzz(func(t *testing.T, code, state, notBefore string) {
		other, err := json.Marshal(map[string]string{"Code": code, "State": state, "NotBefore": notBefore})
		require.NoError(t, err)
		for _, events := range []string{known + "," + string(other), string(other) + "," + known} {
			e, err := parseAWSScheduledEvents("["+events+"]", now, now)
			require.NoError(t, err)
			require.NotNil(t, e)
			assertStorable(t, e)
			assert.WithinRange(t, e.deadline, now.Add(-48*time.Hour), deadline)
		}
	})
}

func FuzzParseAzureEvents(f *testing.F) {
	for _, notBefore := range []string{"Sat, 20 Jun 2026 09:00:00 GMT", "", "Mon, 01 Jan 0001 00:00:00 GMT"} {
		f.Add(`{"Events": [{"EventId": "a", "EventType": "Freeze", "Resources": ["vm_0", "vm_1"]},
			{"EventId": "b", "EventType": "Preempt", "Resources": ["VM_0"], "NotBefore": "` + notBefore + `"}]}`)
	}
	f.Fuzz(func(t *testing.T, body string) {
		e, err := parseAzureEvents(body, "vm_0", "", time.Hour)
		if err != nil {
			assert.ErrorContains(t, err, "the scheduled events")
		}
		if e != nil {
			assertStorable(t, e)
			assert.NotEqual(t, e.deadline.IsZero(), e.timeLeft == 0, "exactly one of deadline and timeLeft must be set")
		}
		// This VM name is longer than the document, so no event can list it.
		otherVMEvent, _ := parseAzureEvents(body, "vm_0"+strings.Repeat("0", len(body)), "", time.Hour)
		assert.Nil(t, otherVMEvent)
	})
}
