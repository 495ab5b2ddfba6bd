package cloud

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
)

const (
	// AzureEvents is the key of the scheduled events.
	AzureEvents = "scheduledevents"
	// AzureMachine is the machine's name in its scale set.
	AzureMachine = "gpus_25"
)

// Azure starts a simulated Azure Instance Metadata Service.
func Azure(tb testing.TB) *Server {
	tb.Helper()
	s := &Server{}
	s.start(tb, map[string]string{"instance/compute/name": AzureMachine, AzureEvents: AzureDocument()}, s.serveAzure)
	return s
}

func (s *Server) serveAzure(w http.ResponseWriter, r *http.Request) {
	key := strings.TrimPrefix(r.URL.Path, "/metadata/")
	query := r.URL.Query()
	// The scheduled events are a JSON document. Every other key is a single value, which must be requested as text.
	validFormat := key == AzureEvents || query.Get("format") == "text"
	if r.Header.Get("Metadata") != "true" || !query.Has("api-version") || !validFormat {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	s.write(w, key)
}

// AzureDocument returns a value for [AzureEvents] that lists the events.
func AzureDocument(events ...string) string {
	return `{"DocumentIncarnation": 1, "Events": [` + strings.Join(events, ", ") + `]}`
}

// AzureEvent returns an event for [AzureDocument]. If at is zero, the event has already started.
func AzureEvent(eventType, machine string, at time.Time) string {
	status := "Scheduled"
	notBefore := at.UTC().Format(http.TimeFormat)
	if at.IsZero() {
		status = "Started"
		notBefore = ""
	}
	const format = `{"EventId": "id-%[1]s", "EventType": %[1]q, "ResourceType": "VirtualMachine", "Resources": [%q],
		"EventStatus": %q, "NotBefore": %q, "Description": "", "EventSource": "Platform", "DurationInSeconds": -1}`
	return fmt.Sprintf(format, eventType, machine, status, notBefore)
}
