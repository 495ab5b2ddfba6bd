// Package metrics exports the state of the node to Prometheus. No label contains a pod name, so
// it is safe for any local user to read the metrics, and the number of series is bounded.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const namePrefix = "gpuguard_"

// Metrics has counters, which count journal entries, and gauges, which are measured when Prometheus scrapes them.
type Metrics struct {
	registry    *prometheus.Registry
	counters    map[journal.Kind]*prometheus.CounterVec
	saves       *prometheus.CounterVec
	saveSeconds *prometheus.HistogramVec
}

// counterSpec defines the counter for one kind of journal entry.
type counterSpec struct {
	kind journal.Kind
	name string
	help string
	// causes has the expected values of the "cause" label. If it is nil, the counter has no labels.
	causes []journal.Cause
}

var counterSpecs = []counterSpec{
	{
		kind: journal.KindStop,
		name: "container_stops_total",
		help: "Containers that were asked to stop.",
	},
	{
		kind: journal.KindCause,
		name: "pod_stops_total",
		help: "Pod stops, by the notice or by the cause that Kubernetes reported.",
		causes: []journal.Cause{
			journal.CauseDiskPressure, journal.CauseMemoryPressure, journal.CauseStorageLimit,
			journal.CauseDisruption, journal.CauseDeletion, journal.CauseProbeFailure, journal.CauseNotice,
		},
	},
	{
		kind: journal.KindOOM,
		name: "oom_kills_total",
		help: "Containers in which the kernel killed a process for lack of memory.",
	},
	{
		kind: journal.KindSignal,
		name: "checkpoint_signals_total",
		help: "Checkpoint signals that were due, whether or not a process caught them.",
	},
	{
		kind: journal.KindHold,
		name: "checkpoint_holds_total",
		help: "Times that the shim began to hold back SIGKILL, or ended such a hold early.",
	},
	{
		kind: journal.KindTimeout,
		name: "checkpoint_timeouts_total",
		help: "Checkpoints that ran out of time.",
	},
	{
		kind: journal.KindStartRefused,
		name: "starts_refused_total",
		help: "Sandboxes and containers that the shim refused, with each repeat counted once in 5 minutes.",
	},
	{
		kind: journal.KindPullRefused,
		name: "pulls_refused_total",
		help: "Pulls for pods that were refused for lack of free space.",
	},
	{
		kind:   journal.KindPullCancelled,
		name:   "pulls_cancelled_total",
		help:   "Pulls for pods that the watchdog cancelled.",
		causes: []journal.Cause{journal.CauseImageTooLarge, journal.CausePullStalled, journal.CauseDeletion},
	},
	{
		kind: journal.KindAudit,
		name: "audit_findings_total",
		help: "Times that a feature in audit mode would have acted.",
	},
}

// New returns metrics whose counters are all 0.
func New(configSource *config.Source) *Metrics {
	m := &Metrics{registry: prometheus.NewRegistry(), counters: map[journal.Kind]*prometheus.CounterVec{}}
	for _, spec := range counterSpecs {
		vector := newCounterVec(spec)
		m.registry.MustRegister(vector)
		m.counters[spec.kind] = vector
	}
	m.saves, m.saveSeconds = newSaveMetrics()
	m.registry.MustRegister(m.saves, m.saveSeconds, &gaugeCollector{config: configSource})
	return m
}

func newSaveMetrics() (*prometheus.CounterVec, *prometheus.HistogramVec) {
	labels := []string{"outcome"}
	saves := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: namePrefix + "checkpoint_saves_total",
		Help: "Saves that have ended, by their outcome.",
	}, labels)
	seconds := prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    namePrefix + "checkpoint_save_duration_seconds",
		Help:    "The time from the checkpoint signal to the end of the save, by its outcome.",
		Buckets: []float64{1, 2, 5, 10, 20, 30, 60, 90, 120, 300, 600, 1800},
	}, labels)
	for _, outcome := range []journal.SaveOutcome{journal.SaveAcknowledged, journal.SaveExited, journal.SaveFailed, journal.SaveTimedOut} {
		saves.WithLabelValues(string(outcome))
		seconds.WithLabelValues(string(outcome))
	}
	return saves, seconds
}

// newCounterVec returns a counter in which every expected series already exists with the value 0.
// PromQL's increase() misses the first increment of a series that does not start at 0.
func newCounterVec(spec counterSpec) *prometheus.CounterVec {
	opts := prometheus.CounterOpts{Name: namePrefix + spec.name, Help: spec.help}
	if spec.causes == nil {
		vector := prometheus.NewCounterVec(opts, nil)
		vector.WithLabelValues()
		return vector
	}
	vector := prometheus.NewCounterVec(opts, []string{"cause"})
	for _, cause := range spec.causes {
		vector.WithLabelValues(string(cause))
	}
	return vector
}

// Count increments the counter for the entry's kind, if that kind has a counter, and records the end of a save.
func (m *Metrics) Count(entry journal.Entry) {
	if entry.Save != nil {
		m.saves.WithLabelValues(string(entry.Save.Outcome)).Inc()
		m.saveSeconds.WithLabelValues(string(entry.Save.Outcome)).Observe(entry.Save.Seconds)
	}
	vector, ok := m.counters[entry.Kind]
	if !ok {
		return
	}
	counter, err := vector.GetMetricWithLabelValues()
	if err != nil {
		// The lookup without labels failed, so this counter has the "cause" label.
		counter, err = vector.GetMetricWithLabelValues(string(entry.Cause))
	}
	if err == nil {
		counter.Inc()
	}
}

// Handler returns an HTTP handler that serves /metrics.
func (m *Metrics) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{
		ErrorHandling:      promhttp.ContinueOnError,
		DisableCompression: true,
	}))
	return mux
}
