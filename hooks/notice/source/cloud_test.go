package source

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// testTimeout bounds a failure, and is no target.
const testTimeout = time.Minute

// testWatcher is a herald that follows a simulated cloud.
type testWatcher struct {
	Publisher

	t      *testing.T
	server *cloud.Server
	config config.Notices
	stop   func()
}

func startWatcher(t *testing.T, kind config.Cloud, server *cloud.Server) *testWatcher {
	t.Helper()
	l := &testWatcher{Publisher: Publisher{Store: notice.Store(t.TempDir()), ShimSockets: t.TempDir()}, t: t, server: server, config: config.Default().Notices}
	l.config.Cloud, l.config.Endpoint, l.config.Pressure = kind, server.URL+"/", false
	l.start()
	t.Cleanup(func() { l.stop() })
	return l
}

func (l *testWatcher) start() {
	ctx, cancel := context.WithCancel(l.t.Context())
	var running sync.WaitGroup
	running.Go(func() { l.Watch(ctx, l.config, eviction.DefaultNodeConfig) })
	l.stop = func() { cancel(); running.Wait() }
}

func (l *testWatcher) waitRaised(source string) (n notice.Notice) {
	l.t.Helper()
	require.Eventually(l.t, func() (found bool) { n, found = l.Store.Get(source); return found }, testTimeout, time.Millisecond, source)
	return n
}

func (l *testWatcher) waitWithdrawn(source string) {
	l.t.Helper()
	require.Eventually(l.t, func() bool { _, found := l.Store.Get(source); return !found }, testTimeout, time.Millisecond, source)
}

// waitPolled waits for two more requests of a key, so that the first has been dealt with.
func (l *testWatcher) waitPolled(key string) {
	l.t.Helper()
	before := countRequests(l.server, key)
	require.Eventually(l.t, func() bool { return countRequests(l.server, key) >= before+2 }, testTimeout, time.Millisecond, key)
}

func countRequests(server *cloud.Server, key string) int {
	return len(slices.DeleteFunc(server.Requests(), func(request string) bool { return !strings.HasSuffix(request, key) }))
}

func (l *testWatcher) assertNoNotices() {
	l.t.Helper()
	notices, err := l.Store.List()
	require.NoError(l.t, err)
	assert.Empty(l.t, notices)
}

func TestWatchGCP(t *testing.T) {
	t.Parallel()
	server := cloud.GCP(t)
	server.Set(cloud.GCPMaintenance, "MIGRATE_ON_HOST_MAINTENANCE")
	l := startWatcher(t, config.CloudGCP, server)
	require.Eventually(t, func() bool { return len(server.Requests()) >= 4 }, testTimeout, time.Millisecond)
	l.assertNoNotices()

	server.Set(cloud.GCPMaintenance, "TERMINATE_ON_HOST_MAINTENANCE")
	maintenance := l.waitRaised("gcp-maintenance")
	assert.Equal(t, time.Hour, maintenance.Deadline.Sub(maintenance.Raised))
	server.Set(cloud.GCPMaintenance, "NONE")
	l.waitWithdrawn("gcp-maintenance")
	assert.Equal(t, 2, countRequests(server, cloud.GCPPreempted), "one request for the value, and one that waits")

	// The value changes while the server is away.
	server.Fail(http.StatusServiceUnavailable)
	server.Set(cloud.GCPPreempted, "TRUE")
	l.waitPolled(cloud.GCPPreempted)
	server.Fail(0)
	first := l.waitRaised("gcp-preemption")
	assert.Equal(t, journal.DetailCloudPreemption, first.Detail)
	assert.Equal(t, 30*time.Second, first.Deadline.Sub(first.Raised))

	l.stop()
	before := countRequests(server, cloud.GCPPreempted)
	l.start()
	require.Eventually(t, func() bool { return countRequests(server, cloud.GCPPreempted) >= before+2 }, testTimeout, time.Millisecond)
	assert.Equal(t, first, l.waitRaised("gcp-preemption"), "a restart neither repeats the notice nor renews its time")

	l.stop()
	l.config.Cloud = config.CloudNone
	l.start()
	l.waitWithdrawn("gcp-preemption")
}

func TestWatchAWS(t *testing.T) {
	t.Parallel()
	server := cloud.AWS(t)
	server.Set(cloud.AWSAutoscaling, "InService")
	l := startWatcher(t, config.CloudAWS, server)
	l.waitPolled(cloud.AWSSpot)
	l.assertNoNotices()
	assert.Equal(t, 1, countRequests(server, "api/token"))

	deadline := time.Now().Add(2 * time.Minute).Truncate(time.Second).UTC()
	server.Set(cloud.AWSToken, "the old one has expired")
	server.Set(cloud.AWSSpot, cloud.SpotAction(deadline))
	server.Set(cloud.AWSRebalance, `{"noticeTime": "2026-10-27T08:22:00Z"}`)
	server.Set(cloud.AWSAutoscaling, "Terminated\n")
	server.Set(cloud.AWSScheduled, `[{"Code": "instance-stop", "EventId": "e", "NotBefore": "2 Jan 2099 09:00:43 GMT", "State": "active"}]`)
	spot := l.waitRaised("aws-spot")
	assert.Equal(t, deadline, spot.Deadline)
	assert.True(t, l.waitRaised("aws-rebalance").IsWarning())
	assert.True(t, l.waitRaised("aws-autoscaling").Imminent(time.Now().Add(time.Hour)), "a lifecycle hook may keep the instance")
	assert.False(t, l.waitRaised("aws-maintenance").Imminent(time.Now()))
	assert.Equal(t, 2, countRequests(server, "api/token"))

	for _, trouble := range []func(){func() { server.Set(cloud.AWSSpot, "<html>") }, func() { server.Fail(http.StatusTooManyRequests) }} {
		trouble()
		l.waitPolled(cloud.AWSSpot)
		standing, _ := l.Store.Get("aws-spot")
		assert.Equal(t, spot, standing, "a fault withdraws nothing")
	}
	server.Fail(0)
	server.Set(cloud.AWSSpot, "")
	l.waitWithdrawn("aws-spot")
}

func TestWatchAzure(t *testing.T) {
	t.Parallel()
	server, soon := cloud.Azure(t), time.Now().Add(time.Minute).Truncate(time.Second).UTC()
	others := []string{cloud.AzureEvent("Preempt", "gpus_2", soon), cloud.AzureEvent("Freeze", cloud.AzureMachine, soon)}
	server.Set(cloud.AzureEvents, cloud.AzureDocument(others...))
	l := startWatcher(t, config.CloudAzure, server)
	l.waitPolled(cloud.AzureEvents)
	l.assertNoNotices()

	server.Set(cloud.AzureEvents, cloud.AzureDocument(append(others,
		cloud.AzureEvent("Redeploy", cloud.AzureMachine, soon.Add(time.Hour)), cloud.AzureEvent("Preempt", "GPUS_25", soon))...))
	scheduled := l.waitRaised("azure")
	assert.Equal(t, soon, scheduled.Deadline)
	assert.Equal(t, journal.DetailCloudPreemption, scheduled.Detail)

	server.Set(cloud.AzureEvents, cloud.AzureDocument(cloud.AzureEvent("Preempt", cloud.AzureMachine, time.Time{})))
	l.waitPolled(cloud.AzureEvents)
	started := l.waitRaised("azure")
	assert.Equal(t, scheduled.Raised, started.Raised, "its start is no second notice")
	assert.True(t, started.Deadline.Before(soon))

	server.Set(cloud.AzureEvents, cloud.AzureDocument())
	l.waitWithdrawn("azure")
	for _, request := range server.Requests() {
		assert.True(t, strings.HasPrefix(request, "GET "), "%s could approve an event", request)
	}
}

func TestParseAWSScheduledEvents(t *testing.T) {
	booted := time.Date(2026, 6, 10, 0, 0, 0, 0, time.UTC)
	scheduled := func(id, code, state, day string) string {
		return fmt.Sprintf(`{"EventId": %q, "Code": %q, "State": %q, "NotBefore": "%s Jun 2026 09:00:00 GMT"}`, id, code, state, day)
	}
	for want, events := range map[string][]string{
		"":         {scheduled("a", "instance-stop", "canceled", "20"), scheduled("b", "instance-stop", "completed", "20"), scheduled("c", "system-reboot", "active", "9")},
		"earliest": {scheduled("a", "instance-stop", "active", "21"), scheduled("earliest", "system-reboot", "active", "20")},
		"overdue":  {scheduled("lapsed", "instance-stop", "active", "1"), scheduled("overdue", "instance-retirement", "active", "09")},
		"readable": {scheduled("a", "instance-stop", "active", "soon"), scheduled("readable", "system-maintenance", "active", "20")},
	} {
		e, err := parseAWSScheduledEvents("["+strings.Join(events, ",")+"]", booted, booted)
		require.NoError(t, err)
		if assert.Equal(t, want != "", e != nil, want) && e != nil {
			assert.Equal(t, want, e.id)
		}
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
	assert.NotNil(t, e, "one that was announced in this boot")
}

// The long poll would not return again for a minute.
func TestPollRetriesANoticeThatCouldNotBeStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		board := filepath.Join(t.TempDir(), "board")
		require.NoError(t, os.WriteFile(board, nil, 0o600))
		h, heard := Publisher{Store: notice.Store(board), ShimSockets: t.TempDir()}, false
		go h.poll(t.Context(), feed{"once", gcpPollInterval, func(ctx context.Context) (*event, error) {
			if heard {
				<-ctx.Done()
			}
			heard = true
			return &event{id: "once", timeLeft: time.Minute}, nil
		}})
		synctest.Wait()
		require.NoError(t, os.Remove(board))
		time.Sleep(2 * retryInterval)
		_, posted := h.Store.Get("once")
		assert.True(t, posted)
	})
}

func TestMetadataClientRejectsRedirectsAndLargeResponses(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/moved" {
			http.Redirect(w, r, "/large", http.StatusFound)
			return
		}
		_, _ = w.Write(make([]byte, maxReplySize+1))
	}))
	defer server.Close()
	for path, want := range map[string]string{"/moved": "status 302", "/large": "too large"} {
		_, err := newMetadataClient(server.URL).do(t.Context(), request{http.MethodGet, path, "Metadata", "true", testTimeout})
		assert.ErrorContains(t, err, want)
	}
}

func TestDetectCloud(t *testing.T) {
	for line, want := range map[string]config.Cloud{
		"product_name=Google Compute Engine": config.CloudGCP,
		"product_serial=GoogleCloud-5F3A":    config.CloudGCP,
		"sys_vendor=Amazon EC2":              config.CloudAWS,
		"product_version=4.11.amazon":        config.CloudAWS,
		"chassis_asset_tag=" + azureAssetTag: config.CloudAzure,
		"sys_vendor=Google":                  config.CloudNone,
		"sys_vendor=Microsoft Corporation":   config.CloudNone,
		"product_uuid=ec2a0f3e-0000":         config.CloudNone,
	} {
		dmi := t.TempDir()
		name, value, _ := strings.Cut(line, "=")
		require.NoError(t, os.WriteFile(filepath.Join(dmi, name), []byte(value+"\n"), 0o600))
		assert.Equal(t, want, detectCloud(dmi), line)
	}
}
