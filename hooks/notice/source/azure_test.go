package source

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestWatchAzure(t *testing.T) {
	t.Parallel()
	server := cloud.Azure(t)
	soon := time.Now().Add(time.Minute).Truncate(time.Second).UTC()
	ignored := []string{
		cloud.AzureEvent("Preempt", "gpus_2", soon),
		cloud.AzureEvent("Freeze", cloud.AzureMachine, soon),
	}
	server.Set(cloud.AzureEvents, cloud.AzureDocument(ignored...))
	w := startWatcher(t, config.CloudAzure, server)
	w.waitPolled(cloud.AzureEvents)
	w.assertNoNotices()

	server.Set(cloud.AzureEvents, cloud.AzureDocument(append(ignored,
		cloud.AzureEvent("Redeploy", cloud.AzureMachine, soon.Add(time.Hour)),
		cloud.AzureEvent("Preempt", "GPUS_25", soon),
	)...))
	scheduled := w.waitRaised("azure")
	assert.Equal(t, soon, scheduled.Deadline)
	assert.Equal(t, journal.DetailCloudPreemption, scheduled.Detail)

	server.Set(cloud.AzureEvents, cloud.AzureDocument(cloud.AzureEvent("Preempt", cloud.AzureMachine, time.Time{})))
	w.waitPolled(cloud.AzureEvents)
	started := w.waitRaised("azure")
	assert.Equal(t, scheduled.Raised, started.Raised, "the start of an event must not raise a second notice")
	assert.True(t, started.Deadline.Before(soon))

	server.Set(cloud.AzureEvents, cloud.AzureDocument())
	w.waitWithdrawn("azure")
	for _, request := range server.Requests() {
		assert.True(t, strings.HasPrefix(request, "GET "), "%s could approve an event", request)
	}
}

func TestParseAzureEventsIgnoresTheRebootThatCausedThisBoot(t *testing.T) {
	document := cloud.AzureDocument(cloud.AzureEvent("Reboot", cloud.AzureMachine, time.Time{}))
	for uptime, want := range map[time.Duration]bool{time.Minute: false, time.Hour: true} {
		e, err := parseAzureEvents(document, cloud.AzureMachine, "", uptime)
		require.NoError(t, err)
		assert.Equal(t, want, e != nil, uptime)
	}
	e, err := parseAzureEvents(document, cloud.AzureMachine, "id-Reboot", time.Minute)
	require.NoError(t, err)
	assert.NotNil(t, e, "an event that was reported during this boot did not cause the boot")
}

func TestAzureApprovesOnlyAUsersRestartOfThisVM(t *testing.T) {
	t.Parallel()
	later := time.Now().Add(15 * time.Minute)
	byUser := func(event string) string { return strings.Replace(event, `"Platform"`, `"User"`, 1) }
	restart := byUser(cloud.AzureEvent("Reboot", cloud.AzureMachine, later))
	for name, event := range map[string]string{
		"platform maintenance": cloud.AzureEvent("Reboot", cloud.AzureMachine, later),
		"a scale-in":           byUser(cloud.AzureEvent("Terminate", cloud.AzureMachine, later)),
		"two VMs":              strings.Replace(restart, `"Resources": [`, `"Resources": ["gpus_2", `, 1),
	} {
		e, err := parseAzureEvents(cloud.AzureDocument(event), cloud.AzureMachine, "", time.Hour)
		require.NoError(t, err)
		assert.False(t, e.approvable, name)
	}

	server := cloud.Azure(t)
	server.Set(cloud.AzureEvents, cloud.AzureDocument(restart))
	w := startWatcher(t, config.CloudAzure, server)
	assert.True(t, w.waitRaised("azure").Imminent(time.Now()), "the workloads must be signalled at once")
	require.Eventually(t, func() bool { return server.AzureApproved("id-Reboot") }, testTimeout, time.Millisecond)
}
