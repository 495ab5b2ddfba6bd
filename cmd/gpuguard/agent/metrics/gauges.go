package metrics

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/internal/version"
	"github.com/gpuguard/gpuguard/nvidia/usage"
	"github.com/gpuguard/gpuguard/storage/api"
)

// gauges leaves out what it cannot measure, so that no alert fires on a guess.
type gauges struct {
	settings *config.Source

	mu       sync.Mutex
	measured time.Time
	last     []prometheus.Metric
}

// Describe sends nothing, which tells the registry that the series vary.
func (*gauges) Describe(chan<- *prometheus.Desc) {}

// Collect measures only so often, since any local user can ask, and that makes work for containerd.
func (g *gauges) Collect(out chan<- prometheus.Metric) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Since(g.measured) > reuseTime {
		g.last, g.measured = g.measure(), time.Now()
	}
	for _, metric := range g.last {
		out <- metric
	}
}

func (g *gauges) measure() []prometheus.Metric {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	settings, fault := g.settings.Peek()
	s := &scrape{settings: settings}
	s.set("build_info", "Always 1, with the agent's version.", 1, "version", version.Version)
	s.set("settings_valid", "0 if the settings file has an error.", truth(fault == nil))
	for feature, mode := range map[string]config.Mode{"fence": settings.Fence.Mode, "reserve": settings.Reserve.Mode, "checkpoint": settings.Checkpoint.Mode} {
		s.set("mode_info", "Always 1, with the mode of each of the three jobs.", 1, "feature", feature, "mode", string(mode))
	}
	var parts sync.WaitGroup
	for _, part := range []func(context.Context){s.runtime, s.gate, s.notices} {
		parts.Go(func() { part(ctx) })
	}
	parts.Wait()
	return s.metrics
}

type scrape struct {
	settings config.Config

	mu      sync.Mutex
	metrics []prometheus.Metric
}

// set takes labels as pairs of a name and a value.
func (s *scrape) set(name, help string, value float64, labels ...string) {
	fixed := prometheus.Labels{}
	for pair := range slices.Chunk(labels, 2) {
		fixed[pair[0]] = pair[1]
	}
	desc := prometheus.NewDesc(prefix+name, help, nil, fixed)
	metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.metrics = append(s.metrics, metric)
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func (s *scrape) runtime(ctx context.Context) {
	conn, err := containerd.Dial(s.settings.Containerd.Address)
	if err != nil {
		return
	}
	defer conn.Close()
	if handlers, err := containerd.ListHandlers(ctx, conn); err == nil && (s.settings.Fence.Mode != config.Off || s.settings.Checkpoint.Mode != config.Off) {
		s.set("handler_registered", "0 if containerd has no handler gpuguard that runs the shim.", truth(handlers.ByName[containerd.HandlerName].IsGuarded()))
	}
	use, err := usage.Read(ctx, conn, s.settings)
	s.set("gpu_owners_known", "0 if the driver or containerd does not answer, or a pod's GPUs are not known.", truth(err == nil && use.Err() == nil))
	if err != nil {
		return
	}
	var allocated, guarded, unfenced float64
	gpus := use.GPUs()
	for _, gpu := range gpus {
		allocated += truth(len(gpu.Pods) > 0)
	}
	for _, pod := range use.Pods {
		guarded += truth(pod.Guarded)
		unfenced += truth(pod.Unfenced() && !slices.Contains(s.settings.Fence.ExemptNamespaces, pod.Namespace))
	}
	s.set("gpus", "GPUs and MIG slices that can be given out.", float64(len(gpus)))
	s.set("gpus_allocated", "Those that a running pod has.", allocated)
	s.set("guarded_pods", "Pods that run under the shim.", guarded)
	if s.settings.Fence.Mode != config.Off {
		s.set("unfenced_pods", "Privileged pods with GPUs that run outside the RuntimeClass.", unfenced)
	}
}

func (s *scrape) gate(ctx context.Context) {
	// With Reserve off, a kubelet can still depend on the gate.
	k, _ := kubelet.Find(ctx)
	if s.settings.Reserve.Mode == config.Off && !socket.IsGate(k.Startup.ImageEndpoint) {
		return
	}
	status, err := api.BudgetMethod.Call(ctx, paths.GateSocket, struct{}{})
	s.set("gate_up", "0 if the gate does not answer, cannot reach containerd, or only forwards.", truth(err == nil))
	if err != nil {
		return
	}
	s.set("pulls_in_flight", "Pulls that the gate is following.", float64(len(status.Pulls)))
	for _, filesystem := range status.Filesystems {
		room, path := filesystem.Bytes, filesystem.Path
		s.set("filesystem_size_bytes", "The size of a filesystem that pulls write to.", float64(room.Capacity), "path", path)
		s.set("filesystem_free_bytes", "Its free space.", float64(room.Free), "path", path)
		s.set("filesystem_reserved_bytes", "What the pulls in flight have yet to write to it.", float64(room.Reserved), "path", path)
		s.set("filesystem_floor_bytes", "The free space below which kubelet evicts.", float64(room.Threshold), "path", path)
		s.set("filesystem_headroom_bytes", "What one more pull can have, without removing an image.", float64(room.AvailableForPulls()), "path", path)
	}
	clients, err := api.ClientsMethod.Call(ctx, paths.GateSocket, struct{}{})
	if serves, sure := clients.Serves(int(k.Startup.Process)); sure && err == nil && k.Startup.Process != 0 {
		s.set("gate_serves_kubelet", "0 if the running kubelet pulls past the gate.", truth(serves))
	}
}

func (s *scrape) notices(context.Context) {
	standing, _ := notice.Store(paths.Notices).ListActive(time.Now())
	for _, n := range standing {
		s.set("notice_info", "Always 1, for each notice or warning that stands.", 1, "source", n.Source)
		if !n.IsWarning() {
			s.set("notice_deadline_timestamp_seconds", "When the node goes away.", float64(n.Deadline.Unix()), "source", n.Source)
		}
	}
}
