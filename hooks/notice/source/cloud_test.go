package source

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
)

// testTimeout only limits how long a failing test waits. It is not a latency target.
const testTimeout = time.Minute

// testWatcher runs [Publisher.Watch] against a simulated metadata service.
type testWatcher struct {
	Publisher

	t      *testing.T
	server *cloud.Server
	config config.Notices
	// stop cancels Watch and waits for it to return.
	stop func()
}

func startWatcher(t *testing.T, kind config.Cloud, server *cloud.Server) *testWatcher {
	t.Helper()
	w := &testWatcher{
		Publisher: Publisher{Store: notice.Store(t.TempDir()), ShimSockets: t.TempDir()},
		t:         t,
		server:    server,
		config:    config.Default().Notices,
	}
	w.config.Cloud = kind
	w.config.Endpoint = server.URL + "/"
	w.config.Pressure = false
	w.start()
	t.Cleanup(func() { w.stop() })
	return w
}

func (w *testWatcher) start() {
	ctx, cancel := context.WithCancel(w.t.Context())
	var running sync.WaitGroup
	running.Go(func() { w.Watch(ctx, w.config, Node{Config: eviction.DefaultNodeConfig}) })
	w.stop = func() {
		cancel()
		running.Wait()
	}
}

// waitRaised waits until the source has a notice, and returns the notice.
func (w *testWatcher) waitRaised(source string) notice.Notice {
	w.t.Helper()
	var n notice.Notice
	require.Eventually(w.t, func() bool {
		var found bool
		n, found = w.Store.Get(source)
		return found
	}, testTimeout, time.Millisecond, source)
	return n
}

func (w *testWatcher) waitWithdrawn(source string) {
	w.t.Helper()
	require.Eventually(w.t, func() bool {
		_, found := w.Store.Get(source)
		return !found
	}, testTimeout, time.Millisecond, source)
}

// waitPolled waits for two more requests for a key. The second request proves
// that the response to the first request has been handled.
func (w *testWatcher) waitPolled(key string) {
	w.t.Helper()
	before := countRequests(w.server, key)
	require.Eventually(w.t, func() bool {
		return countRequests(w.server, key) >= before+2
	}, testTimeout, time.Millisecond, key)
}

func (w *testWatcher) assertNoNotices() {
	w.t.Helper()
	notices, err := w.Store.List()
	require.NoError(w.t, err)
	assert.Empty(w.t, notices)
}

func countRequests(server *cloud.Server, key string) int {
	count := 0
	for _, request := range server.Requests() {
		if strings.HasSuffix(request, key) {
			count++
		}
	}
	return count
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
		dir := t.TempDir()
		name, value, _ := strings.Cut(line, "=")
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(value+"\n"), 0o600))
		assert.Equal(t, want, detectCloud(dir), line)
	}
}
