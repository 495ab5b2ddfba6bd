package source

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	azurePollInterval = time.Second
	azureTimeout      = 5 * time.Second
	// azureFirstTimeout allows for the first request, which turns the service on and can take 2 minutes.
	azureFirstTimeout     = 150 * time.Second
	azureStaleEventWindow = 15 * time.Minute
	// azureTimeLayout is RFC 1123, with days of one digit too.
	azureTimeLayout = "Mon, 2 Jan 2006 15:04:05 GMT"
)

var azureDetails = map[string]journal.Detail{"Preempt": journal.DetailCloudPreemption, "Terminate": journal.DetailCloudScaleIn}

// azureFeeds only ever reads. Approving an event would cut the notice short, for every machine that it lists.
func azureFeeds(service metadataClient) []feed {
	var machine string
	timeout, announced := azureFirstTimeout, ""
	get := func(ctx context.Context, path string, timeout time.Duration) (string, error) {
		got, err := service.do(ctx, request{http.MethodGet, "/metadata/" + path, "Metadata", "true", timeout})
		return got.body, err
	}
	return []feed{{"azure", azurePollInterval, func(ctx context.Context) (_ *event, err error) {
		// In a scale set, this is not the host's name.
		if machine == "" {
			if machine, err = get(ctx, "instance/compute/name?api-version=2021-02-01&format=text", azureTimeout); machine == "" {
				return nil, cmp.Or(err, errors.New("the metadata service gives the machine no name"))
			}
		}
		body, err := get(ctx, "scheduledevents?api-version=2020-07-01", timeout)
		if err != nil {
			return nil, err
		}
		timeout = azureTimeout
		e, err := parseAzureEvents(body, machine, announced, clock.Uptime())
		if e != nil {
			announced = e.id
		}
		return e, err
	}}}
}

// parseAzureEvents returns the earliest event that ends this machine's processes. The
// document has those of its siblings too.
func parseAzureEvents(body, machine, announced string, uptime time.Duration) (earliest *event, err error) {
	var document struct {
		Events []struct {
			EventID, EventType, NotBefore, Description string
			Resources                                  []string
		}
	}
	if err := json.Unmarshal([]byte(body), &document); err != nil {
		return nil, fmt.Errorf("read the scheduled events: %w", err)
	}
	for _, s := range document.Events {
		// A freeze of a few seconds keeps memory and open files.
		if s.EventType == "Freeze" || !slices.ContainsFunc(s.Resources, func(name string) bool { return strings.EqualFold(name, machine) }) {
			continue
		}
		// The event that has caused this boot stays listed for a while.
		if s.NotBefore == "" && azureDetails[s.EventType] == "" && uptime < azureStaleEventWindow && s.EventID != announced {
			continue
		}
		e := &event{
			id: s.EventID, reason: strings.TrimSuffix("Azure has scheduled "+s.EventType+": "+s.Description, ": "),
			detail: cmp.Or(azureDetails[s.EventType], journal.DetailCloudMaintenance), lasting: true,
		}
		// An event that has started has no time.
		if e.deadline, err = time.Parse(azureTimeLayout, s.NotBefore); err != nil || e.deadline.IsZero() {
			e.timeLeft = overdueTimeLeft
		}
		earliest = earlierEvent(earliest, e)
	}
	return earliest, nil
}
