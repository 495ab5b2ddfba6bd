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
	// gcpLongPollTimeout is how long the server holds a request while the value does not change.
	gcpLongPollTimeout = time.Minute
	// gcpRequestTimeout is the client's timeout for a long poll.
	gcpRequestTimeout = gcpLongPollTimeout + 10*time.Second
	// gcpPollInterval only limits the request rate. The waiting happens in the server.
	gcpPollInterval = 10 * time.Millisecond
)

func gcpFeeds(metadata metadataClient, cfg config.Notices) []feed {
	preempted := &event{
		id:       "preempted",
		reason:   "Google Cloud is preempting the machine",
		detail:   journal.DetailCloudPreemption,
		timeLeft: cfg.GCPPreemptionTime.Duration,
	}
	maintenance := &event{
		id:       "maintenance",
		reason:   "Google Cloud will stop the machine for host maintenance",
		detail:   journal.DetailCloudMaintenance,
		timeLeft: cfg.GCPMaintenanceTime.Duration,
		lasting:  true,
	}
	return []feed{
		{
			name:     "gcp-preemption",
			interval: gcpPollInterval,
			read:     gcpKeyReader(metadata, "preempted", map[string]*event{"FALSE": nil, "TRUE": preempted}),
		},
		{
			name:     "gcp-maintenance",
			interval: gcpPollInterval,
			read: gcpKeyReader(metadata, "maintenance-event", map[string]*event{
				"NONE": nil,
				// The machine keeps running during a live migration.
				"MIGRATE_ON_HOST_MAINTENANCE":   nil,
				"TERMINATE_ON_HOST_MAINTENANCE": maintenance,
				"SHUTDOWN_ON_HOST_MAINTENANCE":  maintenance,
			}),
		},
	}
}

// gcpKeyReader returns a function that long-polls a metadata key and looks up
// its value in eventsByValue. Each request carries the ETag of the last
// response, so that a change between two requests is not missed.
func gcpKeyReader(metadata metadataClient, key string, eventsByValue map[string]*event) readFunc {
	// No value has this ETag, so the first request returns at once.
	last := response{etag: "0"}
	return func(ctx context.Context) (*event, error) {
		query := url.Values{
			"wait_for_change": {"true"},
			"last_etag":       {last.etag},
			"timeout_sec":     {fmt.Sprint(gcpLongPollTimeout.Seconds())},
		}
		start := time.Now()
		resp, err := metadata.do(ctx, request{
			method:      http.MethodGet,
			path:        "/computeMetadata/v1/instance/" + key + "?" + query.Encode(),
			headerName:  "Metadata-Flavor",
			headerValue: "Google",
			timeout:     gcpRequestTimeout,
		})
		if err != nil {
			return nil, err
		}
		e, known := eventsByValue[resp.body]
		if !known {
			return nil, fmt.Errorf("%s has the unknown value %.100q", key, resp.body)
		}

		unchanged := resp.body == last.body
		last = resp
		if unchanged && time.Since(start) < retryInterval {
			// The server did not hold the request; it may be a proxy. Poll it only once a second.
			clock.Sleep(ctx, retryInterval)
		}
		return e, nil
	}
}
