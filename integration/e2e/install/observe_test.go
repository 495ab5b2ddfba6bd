package install

import (
	"encoding/json"
	"errors"
	"net"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/usage"
)

// waitForMetrics waits until the metrics have a line for each pattern, and returns the metrics. A pattern is a regular
// expression for a whole line without the prefix "gpuguard_".
func waitForMetrics(t *testing.T, address string, patterns ...string) string {
	t.Helper()
	var metrics string
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the expected metrics", func() error {
		var err error
		metrics, err = incident.Scrape(t.Context(), address)
		if err != nil {
			return err
		}
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)^gpuguard_" + pattern + "$").MatchString(metrics) {
				return errors.New("no line matches " + pattern + " in\n" + metrics)
			}
		}
		return nil
	}))
	return metrics
}

// waitForEvents waits until gpuguard has sent an Event that matches a field selector, and returns kubectl's list of
// the matching Events.
func waitForEvents(t *testing.T, selector string) string {
	t.Helper()
	var events string
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "an Event with "+selector, func() error {
		var err error
		events, err = kubectl(t.Context(), "get", "events", "--no-headers", "--field-selector=source=gpuguard,"+selector)
		if events == "" {
			return errors.Join(errors.New("no Event matches"), err)
		}
		return nil
	}))
	return events
}

// assertStatusOutput checks the text, colored and JSON output of "gpuguard status" in [TestStatusMetricsAndEvents].
// watchedGPU is the GPU of the pod "watched".
func assertStatusOutput(t *testing.T, watchedGPU inventory.GPU) {
	t.Helper()
	text := node.Must(t, gpuguard, "status")
	t.Log("\n" + text)
	assert.Regexp(t, watchedGPU.DevicePath()+" +"+watchedGPU.UUID+" +default/watched\n", text)
	assert.Contains(t, text, "default/outsider (privileged, outside the RuntimeClass)")
	assert.Regexp(t, `\n\[#+\.+_+\]\n`, text)
	assert.Regexp(t, `notify +in (1h59m\d+s|2h0m0s) +rack  \[2Jmove\n`, text)
	assert.NotContains(t, text, "\x1b")

	onTerminal := node.Must(t, node.Run,
		"env", "TERM=xterm", "script", "--quiet", "--command", installtest.Program+" status", "/dev/null")
	assert.Contains(t, onTerminal, "\x1b[32menforce\x1b[0m")

	var status struct {
		Fence      struct{ GPUs []usage.GPU }
		Checkpoint struct{ Notices []struct{ Source string } }
	}
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, gpuguard, "status", "--output=json")), &status))
	require.Len(t, status.Fence.GPUs, len(node.GPUs))
	for _, gpu := range status.Fence.GPUs {
		usedByWatchedPod := len(gpu.Pods) == 1 && gpu.Pods[0].Name == "watched" && gpu.Pods[0].Guarded
		assert.Equal(t, gpu.UUID == watchedGPU.UUID, usedByWatchedPod)
	}
	assert.Len(t, status.Checkpoint.Notices, 1)
}

// assertMetricsAreValid checks that promtool accepts the metrics, and that they include every metric that the
// packaged alert rules use.
func assertMetricsAreValid(t *testing.T, metrics string) {
	t.Helper()
	promtool := exec.CommandContext(t.Context(), node.Tool(t, "debian/usr/bin/promtool"), "check", "metrics")
	promtool.Stdin = strings.NewReader(metrics)
	output, err := promtool.CombinedOutput()
	require.NoError(t, err, string(output))

	alertRules := readFile(t, "/usr/share/gpuguard/alerts.yaml")
	for _, name := range regexp.MustCompile(`gpuguard_\w+`).FindAllString(alertRules, -1) {
		assert.Contains(t, metrics, "\n"+name+" ")
	}
}

func TestStatusMetricsAndEvents(t *testing.T) {
	n := installAndSetUp(t)
	const loopbackAddress = "127.0.0.1:9479"
	waitForMetrics(t, loopbackAddress,
		"gpus 4",
		"gpus_allocated 0",
		"pulls_refused_total 0",
		"gate_up 1",
		"gate_serves_kubelet 1",
		"handler_registered 1",
		`build_info{version="1.0.0"} 1`)
	_, err := incident.Scrape(t.Context(), "10.200.0.1:9479")
	require.ErrorContains(t, err, "connection refused", "by default, metrics must be served only on loopback")

	// Start one GPU pod that uses gpuguard, and one that does not.
	workload := installtest.StartWorkload(t, n, "watched")
	watchedGPU := fencetest.Allocated(t, workload.In["main"])[0]
	outsider := node.Pod("outsider", node.Stock, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	outsider.Spec.RuntimeClassName = nil
	n.RunPods(t, outsider)

	// A refused pull, a refused pod and a notice each cause an Event.
	installtest.AssertOversizedPullIsRefused(t, n, installtest.Program, "huge-watched")
	assert.Contains(t, waitForEvents(t, "reason=PullRefused,involvedObject.name=huge-watched"), "does not fit on this node")
	typo := node.Pod("typo", node.Guarded, node.Container("main"))
	typo.Annotations["gpuguard.io/checkpoint-singal"] = "SIGUSR1"
	n.Submit(t, typo)
	assert.Contains(t, waitForEvents(t, "reason=StartRefused"), "checkpoint-singal")
	node.Must(t, gpuguard, "notify", "--reason", "rack \x1b[2Jmove", "--in", "2h")
	assert.Contains(t, waitForEvents(t, "reason=NodeNotice,involvedObject.kind=Node"), "Notice from notify")
	assert.Contains(t, node.Must(t, kubectl, "describe", "node", node.Name), "NodeNotice")

	assertStatusOutput(t, watchedGPU)

	metrics := waitForMetrics(t, loopbackAddress,
		"gpus_allocated 2",
		"guarded_pods 1",
		"unfenced_pods 1",
		`pulls_refused_total [1-9]`,
		"starts_refused_total 1",
		`notice_deadline_timestamp_seconds{source="notify"} .*`,
		`filesystem_floor_bytes{path=".*"} 1.47.*`)
	assert.NotContains(t, metrics, "watched", "metrics must not contain pod names")
	assertMetricsAreValid(t, metrics)

	// Simulate a hung driver by replacing one of its procfs files with a FIFO, so that reading the file blocks.
	informationFile := "/proc/driver/nvidia/gpus/" + watchedGPU.BusID + "/information"
	node.Must(t, node.Run, "sh", "-c", `mv "$0" "$0.kept" && mkfifo "$0"`, informationFile)
	waitForMetrics(t, loopbackAddress, "gpu_owners_known 0", "gate_up 1")
	assert.Regexp(t, "(?s)This is incomplete: .* timed out reading.*Reserve: enforce", node.Must(t, gpuguard, "status"))
	node.Must(t, node.Run, "sh", "-c", `exec 3<>"$0" && mv "$0.kept" "$0"`, informationFile)

	node.Must(t, gpuguard, "notify", "--cancel")
	waitForEvents(t, "reason=NodeNoticeEnded")
	workload.AssertSavesOnDeletion(t)
	waitForMetrics(t, loopbackAddress, "checkpoint_signals_total 1", `pod_stops_total{cause="deletion"} 1`)

	// If the new metrics port is in use, the agent keeps running, and serves the metrics once the port is free.
	const nodeAddress = "10.200.0.1:9480"
	otherListener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", nodeAddress)
	require.NoError(t, err)
	replaceFile(t, paths.Config, "metrics.address = ':9480'")
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the agent to close the old metrics address", func() error {
		if _, err := incident.Scrape(t.Context(), loopbackAddress); err == nil {
			return errors.New("the old address still serves metrics")
		}
		return nil
	}))
	require.NoError(t, otherListener.Close())
	waitForMetrics(t, nodeAddress, "checkpoint_signals_total 1")
}

func TestExampleManifestsAreValid(t *testing.T) {
	installPackage(t)
	createRuntimeClass(t)

	// The runner example is a Helm values file, so build a pod from its pod template.
	var values struct {
		Template map[string]any `json:"template"`
	}
	require.NoError(t, yaml.Unmarshal([]byte(readFile(t, node.Source("examples/actions-runner-values.yaml"))), &values))
	runnerPod, err := json.Marshal(map[string]any{
		"apiVersion": "v1",
		"kind":       "Pod",
		"metadata":   map[string]any{"name": "runner"},
		"spec":       values.Template["spec"],
	})
	require.NoError(t, err)
	dir := writeFiles(t, map[string]string{"runner.json": string(runnerPod)})

	created := node.Must(t, kubectl, "create", "--dry-run=server", "--validate=strict", "--output=name",
		"--filename", dir+"/runner.json", "--filename", node.Source("examples/training-job.yaml"))
	assert.Equal(t, "pod/runner\njob.batch/train\n", created)
}
