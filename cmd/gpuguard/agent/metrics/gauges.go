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

const (
	// scrapeTimeout is shorter than Prometheus's default scrape timeout of 10 s.
	scrapeTimeout = 8 * time.Second
	// cacheLifetime is how long the measured gauges are reused for further scrapes.
	cacheLifetime = 5 * time.Second
)

// gaugeCollector is the Prometheus collector for all gauges. It leaves out a gauge that it
// cannot measure, so that no alert fires on a guessed value.
type gaugeCollector struct {
	config *config.Source

	// mu guards measuredAt and cached. Collect holds it while it sends the gauges, and during the whole
	// measurement, which calls containerd and the gate for up to scrapeTimeout. Concurrent scrapes
	// therefore share one measurement. mu is taken before scrape.mu.
	mu         sync.Mutex
	measuredAt time.Time
	cached     []prometheus.Metric
}

// Describe sends no descriptors, which tells the registry that the set of series can vary.
func (*gaugeCollector) Describe(chan<- *prometheus.Desc) {}

// Collect sends the gauges to out. It measures them at most once per cacheLifetime, because any
// local user can request the metrics, and each measurement puts load on containerd.
func (c *gaugeCollector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.measuredAt) > cacheLifetime {
		c.cached = measureGauges(c.config)
		c.measuredAt = time.Now()
	}
	for _, metric := range c.cached {
		out <- metric
	}
}

func measureGauges(configSource *config.Source) []prometheus.Metric {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	cfg, configErr := configSource.Peek()
	s := &scrape{config: cfg}
	s.addGauge("build_info", "Always 1, with the agent's version.", 1, "version", version.Version)
	s.addGauge("settings_valid", "0 if the config file has an error.", boolToFloat(configErr == nil))
	s.addMode("fence", cfg.Fence.Mode)
	s.addMode("reserve", cfg.Reserve.Mode)
	s.addMode("checkpoint", cfg.Checkpoint.Mode)

	var wg sync.WaitGroup
	wg.Go(func() { s.measureRuntime(ctx) })
	wg.Go(func() { s.measureGate(ctx) })
	wg.Go(s.measureNotices)
	wg.Wait()
	return s.metrics
}

// scrape gathers the gauges of one measurement from several goroutines.
type scrape struct {
	config config.Config

	// mu guards metrics. No other lock is taken, and no slow work is done, while it is held.
	mu      sync.Mutex
	metrics []prometheus.Metric
}

// addGauge adds one series. labelPairs alternates between label names and their values.
func (s *scrape) addGauge(name, help string, value float64, labelPairs ...string) {
	labels := prometheus.Labels{}
	for pair := range slices.Chunk(labelPairs, 2) {
		labels[pair[0]] = pair[1]
	}
	desc := prometheus.NewDesc(namePrefix+name, help, nil, labels)
	metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.metrics = append(s.metrics, metric)
}

func (s *scrape) addMode(feature string, mode config.Mode) {
	s.addGauge("mode_info", "Always 1, with the mode of each of the three features.",
		1, "feature", feature, "mode", string(mode))
}

func boolToFloat(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// measureRuntime adds the gauges for the runtime handler, the GPUs and the pods.
func (s *scrape) measureRuntime(ctx context.Context) {
	conn, err := containerd.Dial(s.config.Containerd.Address)
	if err != nil {
		return
	}
	defer conn.Close()

	needsShim := s.config.Fence.Mode != config.Off || s.config.Checkpoint.Mode != config.Off
	handlers, err := containerd.ListHandlers(ctx, conn)
	if err == nil && needsShim {
		s.addGauge("handler_registered", "0 if containerd has no handler named gpuguard that runs the shim.",
			boolToFloat(handlers.ByName[containerd.HandlerName].IsGuarded()))
	}

	snapshot, err := usage.Read(ctx, conn, s.config)
	s.addGauge("gpu_owners_known", "0 if the driver or containerd does not answer, or a pod's GPUs are not known.",
		boolToFloat(err == nil && snapshot.Err() == nil))
	if err != nil {
		return
	}
	s.addGPUUsage(snapshot)
}

func (s *scrape) addGPUUsage(snapshot usage.Snapshot) {
	gpus := snapshot.GPUs()
	var allocatedGPUs float64
	for _, gpu := range gpus {
		if len(gpu.Pods) > 0 {
			allocatedGPUs++
		}
	}
	var guardedPods, unfencedPods float64
	for _, pod := range snapshot.Pods {
		if pod.Guarded {
			guardedPods++
		}
		if pod.Unfenced() && !slices.Contains(s.config.Fence.ExemptNamespaces, pod.Namespace) {
			unfencedPods++
		}
	}

	s.addGauge("gpus", "GPUs and MIG devices that can be allocated.", float64(len(gpus)))
	s.addGauge("gpus_allocated", "GPUs and MIG devices that are allocated to a running pod.", allocatedGPUs)
	s.addGauge("guarded_pods", "Pods that run under the shim.", guardedPods)
	if s.config.Fence.Mode != config.Off {
		s.addGauge("unfenced_pods", "Privileged pods with GPUs that run outside the RuntimeClass.", unfencedPods)
	}
}

// measureGate adds the gauges for the gate and its disk budget.
func (s *scrape) measureGate(ctx context.Context) {
	// Even when Reserve is off, kubelet depends on the gate if it is configured to use the gate.
	kubeletConfig, _ := kubelet.Find(ctx)
	if s.config.Reserve.Mode == config.Off && !socket.IsGate(kubeletConfig.Startup.ImageEndpoint) {
		return
	}

	status, err := api.BudgetMethod.Call(ctx, paths.GateSocket, struct{}{})
	s.addGauge("gate_up", "0 if the gate does not answer, cannot reach containerd, or forwards pulls without checking them.",
		boolToFloat(err == nil))
	if err != nil {
		return
	}
	s.addGauge("pulls_in_flight", "Pulls in progress that the gate tracks.", float64(len(status.Pulls)))
	for _, filesystem := range status.Filesystems {
		s.addFilesystem(filesystem)
	}

	clients, err := api.ClientsMethod.Call(ctx, paths.GateSocket, struct{}{})
	if err != nil {
		return
	}
	kubeletPID := int(kubeletConfig.Startup.Process)
	if kubeletPID == 0 {
		return
	}
	if connected, known := clients.Serves(kubeletPID); known {
		s.addGauge("gate_serves_kubelet", "0 if the running kubelet pulls images without the gate.", boolToFloat(connected))
	}
}

func (s *scrape) addFilesystem(filesystem api.Filesystem) {
	add := func(name, help string, bytes int64) {
		s.addGauge(name, help, float64(bytes), "path", filesystem.Path)
	}
	space := filesystem.Bytes
	add("filesystem_size_bytes", "The size of a filesystem that pulls write to.", space.Capacity)
	add("filesystem_free_bytes", "The free space of the filesystem.", space.Free)
	add("filesystem_reserved_bytes", "The space that pulls in progress still need on the filesystem.", space.Reserved)
	add("filesystem_floor_bytes", "The free space below which kubelet evicts pods.", space.Threshold)
	add("filesystem_headroom_bytes", "The space that a new pull can use without removing an image.", space.AvailableForPulls())
}

func (s *scrape) measureNotices() {
	active, _ := notice.Store(paths.Notices).ListActive(time.Now())
	for _, n := range active {
		s.addGauge("notice_info", "Always 1, for each active notice or warning.", 1, "source", n.Source)
		if !n.IsWarning() {
			s.addGauge("notice_deadline_timestamp_seconds", "The time at which the node shuts down, according to the notice.",
				float64(n.Deadline.Unix()), "source", n.Source)
		}
	}
}
