package source

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

func TestWatchGCP(t *testing.T) {
	t.Parallel()
	server := cloud.GCP(t)
	server.Set(cloud.GCPMaintenance, "MIGRATE_ON_HOST_MAINTENANCE")
	w := startWatcher(t, config.CloudGCP, server)
	require.Eventually(t, func() bool { return len(server.Requests()) >= 4 }, testTimeout, time.Millisecond)
	w.assertNoNotices()

	server.Set(cloud.GCPMaintenance, "TERMINATE_ON_HOST_MAINTENANCE")
	maintenance := w.waitRaised("gcp-maintenance")
	assert.Equal(t, time.Hour, maintenance.Deadline.Sub(maintenance.Raised))
	server.Set(cloud.GCPMaintenance, "NONE")
	w.waitWithdrawn("gcp-maintenance")
	assert.Equal(t, 2, countRequests(server, cloud.GCPPreempted), "one request for the value, and one long poll")

	// The value changes while the server is unavailable.
	server.Fail(http.StatusServiceUnavailable)
	server.Set(cloud.GCPPreempted, "TRUE")
	w.waitPolled(cloud.GCPPreempted)
	server.Fail(0)
	first := w.waitRaised("gcp-preemption")
	assert.Equal(t, journal.DetailCloudPreemption, first.Detail)
	assert.Equal(t, 30*time.Second, first.Deadline.Sub(first.Raised))

	w.stop()
	before := countRequests(server, cloud.GCPPreempted)
	w.start()
	require.Eventually(t, func() bool {
		return countRequests(server, cloud.GCPPreempted) >= before+2
	}, testTimeout, time.Millisecond)
	assert.Equal(t, first, w.waitRaised("gcp-preemption"), "a restart must not change the notice")

	w.stop()
	w.config.Cloud = config.CloudNone
	w.start()
	w.waitWithdrawn("gcp-preemption")
}
