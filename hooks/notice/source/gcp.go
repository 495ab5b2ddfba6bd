package source

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	// gcpLongPollTimeout is how long the server keeps a request whose answer has not changed.
	gcpLongPollTimeout = time.Minute
	// gcpPollInterval only bounds the rate: it is the server that waits.
	gcpPollInterval = 10 * time.Millisecond
)

func gcpFeeds(service metadataClient, settings config.Notices) []feed {
	preempted := &event{id: "preempted", reason: "Google Cloud is preempting the machine", detail: journal.DetailCloudPreemption, timeLeft: settings.GCPPreemptionTime.Duration}
	maintenance := &event{
		id: "maintenance", reason: "Google Cloud will stop the machine for host maintenance", detail: journal.DetailCloudMaintenance,
		timeLeft: settings.GCPMaintenanceTime.Duration, lasting: true,
	}
	return []feed{
		{"gcp-preemption", gcpPollInterval, gcpKeyReader(service, "preempted", map[string]*event{"FALSE": nil, "TRUE": preempted})},
		{"gcp-maintenance", gcpPollInterval, gcpKeyReader(service, "maintenance-event", map[string]*event{
			"NONE": nil,
			// The machine runs on through a live migration.
			"MIGRATE_ON_HOST_MAINTENANCE":   nil,
			"TERMINATE_ON_HOST_MAINTENANCE": maintenance,
			"SHUTDOWN_ON_HOST_MAINTENANCE":  maintenance,
		})},
	}
}

// gcpKeyReader long-polls a key. With the last ETag, a change between two requests is not missed.
func gcpKeyReader(service metadataClient, key string, meanings map[string]*event) func(context.Context) (*event, error) {
	// This matches no value, so the first answer comes at once.
	last := response{etag: "0"}
	return func(ctx context.Context) (*event, error) {
		query := url.Values{"wait_for_change": {"true"}, "last_etag": {last.etag}, "timeout_sec": {fmt.Sprint(gcpLongPollTimeout.Seconds())}}
		asked := time.Now()
		got, err := service.do(ctx, request{
			method: http.MethodGet, path: "/computeMetadata/v1/instance/" + key + "?" + query.Encode(),
			headerName: "Metadata-Flavor", headerValue: "Google", timeout: gcpLongPollTimeout + 10*time.Second,
		})
		if err != nil {
			return nil, err
		}
		e, known := meanings[got.body]
		if !known {
			return nil, fmt.Errorf("%s has the unknown value %.100q", key, got.body)
		}
		unchanged := got.body == last.body
		if last = got; unchanged && time.Since(asked) < retryInterval {
			// A server that does not wait, such as a proxy, is asked once a second.
			clock.Sleep(ctx, retryInterval)
		}
		return e, nil
	}
}
