package source

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	azureEventsPath   = "scheduledevents?api-version=2020-07-01"
	azurePollInterval = time.Second
	azureTimeout      = 5 * time.Second
	// azureFirstTimeout is the timeout until a request for scheduled events has
	// succeeded. The first request enables the service, which can take 2 minutes.
	azureFirstTimeout = 150 * time.Second
	// azureStaleEventWindow is the time after boot during which a started
	// maintenance event is assumed to be the event that caused the boot.
	azureStaleEventWindow = 15 * time.Minute
	// azureTimeLayout is RFC 1123, but also accepts a day with one digit.
	azureTimeLayout = "Mon, 2 Jan 2006 15:04:05 GMT"
)

func azureFeeds(metadata metadataClient) []feed {
	reader := &azureReader{metadata: metadata, eventsTimeout: azureFirstTimeout}
	return []feed{{name: "azure", interval: azurePollInterval, read: reader.read, approve: reader.approve}}
}

// azureReader reads Azure's Scheduled Events.
type azureReader struct {
	metadata      metadataClient
	eventsTimeout time.Duration
	// vmName is the name that events use for this VM. In a scale set, it differs from the hostname.
	vmName string
	// lastEventID is the ID of the last event that read returned.
	lastEventID string
}

func (r *azureReader) read(ctx context.Context) (*event, error) {
	if r.vmName == "" {
		name, err := r.get(ctx, "instance/compute/name?api-version=2021-02-01&format=text", azureTimeout)
		if err != nil {
			return nil, err
		}
		if name == "" {
			return nil, errors.New("the metadata service returned an empty VM name")
		}
		r.vmName = name
	}

	body, err := r.get(ctx, azureEventsPath, r.eventsTimeout)
	if err != nil {
		return nil, err
	}
	r.eventsTimeout = azureTimeout

	e, err := parseAzureEvents(body, r.vmName, r.lastEventID, clock.Uptime())
	if e != nil {
		r.lastEventID = e.id
	}
	return e, err
}

func (r *azureReader) get(ctx context.Context, path string, timeout time.Duration) (string, error) {
	resp, err := r.metadata.do(ctx, request{
		method:      http.MethodGet,
		path:        "/metadata/" + path,
		headerName:  "Metadata",
		headerValue: "true",
		timeout:     timeout,
	})
	return resp.body, err
}

// approve lets an event start before its NotBefore time.
func (r *azureReader) approve(ctx context.Context, id string) error {
	body, err := json.Marshal(map[string]any{"StartRequests": []map[string]string{{"EventId": id}}})
	if err != nil {
		return err
	}
	_, err = r.metadata.do(ctx, request{
		method:      http.MethodPost,
		path:        "/metadata/" + azureEventsPath,
		body:        string(body),
		headerName:  "Metadata",
		headerValue: "true",
		timeout:     azureTimeout,
	})
	return err
}

// parseAzureEvents returns the earliest event that ends the processes of the
// named VM, or nil. The document also lists events for other VMs of the same
// group. lastEventID is the event that this agent reported last, which
// therefore cannot have caused the current boot.
func parseAzureEvents(body, vmName, lastEventID string, uptime time.Duration) (*event, error) {
	var document struct {
		Events []struct {
			EventID     string
			EventType   string
			EventSource string
			NotBefore   string
			Description string
			Resources   []string
		}
	}
	if err := json.Unmarshal([]byte(body), &document); err != nil {
		return nil, fmt.Errorf("read the scheduled events: %w", err)
	}

	isThisVM := func(name string) bool { return strings.EqualFold(name, vmName) }
	var earliest *event
	for _, scheduled := range document.Events {
		// A freeze lasts a few seconds, and preserves memory and open files.
		if scheduled.EventType == "Freeze" || !slices.ContainsFunc(scheduled.Resources, isThisVM) {
			continue
		}

		// An event that has started has an empty NotBefore. The event that caused
		// the current boot stays listed in that state for a while.
		detail := azureDetail(scheduled.EventType)
		startedMaintenance := scheduled.NotBefore == "" && detail == journal.DetailCloudMaintenance
		causedThisBoot := startedMaintenance && uptime < azureStaleEventWindow && scheduled.EventID != lastEventID
		if causedThisBoot {
			continue
		}

		e := &event{
			id:      scheduled.EventID,
			reason:  strings.TrimSuffix("Azure has scheduled "+scheduled.EventType+": "+scheduled.Description, ": "),
			detail:  detail,
			lasting: true,
		}
		deadline, err := time.Parse(azureTimeLayout, scheduled.NotBefore)
		e.deadline = deadline
		// Treat an event without a valid time as an event that has started.
		if err != nil || deadline.IsZero() {
			e.timeLeft = overdueTimeLeft
		} else if scheduled.EventSource == "User" && detail == journal.DetailCloudMaintenance && len(scheduled.Resources) == 1 {
			// A user's restart or redeploy would start at once if nothing had enabled Scheduled Events.
			// An event that lists other VMs is not approved, because approval ends their notice too.
			e.approvable = true
			e.timeLeft = notice.Lead
		}
		earliest = earlierEvent(earliest, e)
	}
	return earliest, nil
}

// azureDetail returns the journal detail for an Azure event type.
func azureDetail(eventType string) journal.Detail {
	switch eventType {
	case "Preempt":
		return journal.DetailCloudPreemption
	case "Terminate":
		return journal.DetailCloudScaleIn
	default:
		return journal.DetailCloudMaintenance
	}
}
