// Package metrics describes the node for Prometheus. No label names a pod, so any
// local user may read them, and their number is bounded.
package metrics

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	prefix = "gpuguard_"
	// scrapeTimeout is within Prometheus's default of 10 s.
	scrapeTimeout = 8 * time.Second
	reuseTime     = 5 * time.Second
)

// Metrics counts the journal's entries, and measures the rest at each scrape.
type Metrics struct {
	registry *prometheus.Registry
	byKind   map[journal.Kind]*prometheus.CounterVec
}

var (
	stopCauses = []journal.Cause{
		journal.CauseDiskPressure, journal.CauseMemoryPressure, journal.CauseStorageLimit,
		journal.CauseDisruption, journal.CauseDeletion, journal.CauseProbeFailure,
	}
	cancelCauses = []journal.Cause{journal.CauseImageTooLarge, journal.CausePullStalled, journal.CauseDeletion}
)

// New returns metrics whose counters are all 0.
func New(settings *config.Source) *Metrics {
	m := &Metrics{registry: prometheus.NewRegistry(), byKind: map[journal.Kind]*prometheus.CounterVec{}}
	for _, counter := range []struct {
		kind       journal.Kind
		name, help string
		causes     []journal.Cause
	}{
		{journal.KindStop, "container_stops_total", "Containers that were asked to stop.", nil},
		{journal.KindCause, "pod_stops_total", "Stops of pods, by the cause that Kubernetes gave.", stopCauses},
		{journal.KindOOM, "oom_kills_total", "Containers in which the kernel killed a process for lack of memory.", nil},
		{journal.KindSignal, "checkpoint_signals_total", "Checkpoint signals that were due, whether or not a process caught them.", nil},
		{journal.KindHold, "checkpoint_holds_total", "Holds of SIGKILL that began or were cut short.", nil},
		{journal.KindTimeout, "checkpoint_timeouts_total", "Saves that ran out of time.", nil},
		{journal.KindStartRefused, "starts_refused_total", "Sandboxes and containers that the shim refused, with each repeat counted once in 5 minutes.", nil},
		{journal.KindPullRefused, "pulls_refused_total", "Pulls for pods that were refused for lack of room.", nil},
		{journal.KindPullCancelled, "pulls_cancelled_total", "Pulls for pods that the watchdog ended.", cancelCauses},
		{journal.KindAudit, "audit_findings_total", "Times that a job in audit mode would have acted.", nil},
	} {
		var labels []string
		if counter.causes != nil {
			labels = []string{"cause"}
		}
		vector := prometheus.NewCounterVec(prometheus.CounterOpts{Name: prefix + counter.name, Help: counter.help}, labels)
		// increase() misses the first event of a series that does not begin at 0.
		for _, cause := range counter.causes {
			vector.WithLabelValues(string(cause))
		}
		if labels == nil {
			vector.WithLabelValues()
		}
		m.registry.MustRegister(vector)
		m.byKind[counter.kind] = vector
	}
	m.registry.MustRegister(&gauges{settings: settings})
	return m
}

// Count takes note of a new entry.
func (m *Metrics) Count(entry journal.Entry) {
	vector, counted := m.byKind[entry.Kind]
	if !counted {
		return
	}
	counter, err := vector.GetMetricWithLabelValues()
	if err != nil {
		counter, err = vector.GetMetricWithLabelValues(string(entry.Cause))
	}
	if err == nil {
		counter.Inc()
	}
}

// Handler serves /metrics.
func (m *Metrics) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, DisableCompression: true,
	}))
	return mux
}
