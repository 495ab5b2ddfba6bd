package install

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/integration/fencetest"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/usage"
)

func scrape(ctx context.Context, address string) (string, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return string(text), err
}

// awaitMetrics returns a scrape that has a line for each pattern.
func awaitMetrics(t *testing.T, address string, patterns ...string) (text string) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the metrics", func() (err error) {
		text, err = scrape(t.Context(), address)
		for _, pattern := range patterns {
			if err == nil && !regexp.MustCompile("(?m)^gpuguard_"+pattern+"$").MatchString(text) {
				err = errors.New("no " + pattern + " in\n" + text)
			}
		}
		return err
	}))
	return text
}

func awaitEvents(t *testing.T, selector string) (events string) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "an Event with "+selector, func() (err error) {
		if events, err = kubectl(t.Context(), "get", "events", "--no-headers", "--field-selector=source=gpuguard,"+selector); events == "" {
			return errors.Join(errors.New("there is none"), err)
		}
		return nil
	}))
	return events
}

func TestStatusMetricsAndEvents(t *testing.T) {
	n := withInstallation(t)
	const loopback = "127.0.0.1:9479"
	awaitMetrics(t, loopback, "gpus 4", "gpus_allocated 0", "pulls_refused_total 0", "gate_up 1", "gate_serves_kubelet 1", "handler_registered 1", `build_info{version="1.0.0"} 1`)
	_, err := scrape(t.Context(), "10.200.0.1:9479")
	require.ErrorContains(t, err, "connection refused", "only on loopback")

	job := installtest.Start(t, n, "watched")
	own := fencetest.Allocated(t, job.In["main"])[0]
	outsider := node.Pod("outsider", node.Stock, node.WithGPUs(node.Privileged(node.Container("main")), 1))
	outsider.Spec.RuntimeClassName = nil
	n.RunPods(t, outsider)
	installtest.AssertKubeletsPullIsRefused(t, n, installtest.Program, "huge-watched")
	assert.Contains(t, awaitEvents(t, "reason=PullRefused,involvedObject.name=huge-watched"), "does not fit on this node")
	typo := node.Pod("typo", node.Guarded, node.Container("main"))
	typo.Annotations["gpuguard.io/checkpoint-singal"] = "SIGUSR1"
	n.Submit(t, typo)
	assert.Contains(t, awaitEvents(t, "reason=StartRefused"), "checkpoint-singal")
	node.Must(t, gpuguard, "notify", "--reason", "rack \x1b[2Jmove", "--in", "2h")
	assert.Contains(t, awaitEvents(t, "reason=NodeNotice,involvedObject.kind=Node"), "Notice from notify")
	assert.Contains(t, node.Must(t, kubectl, "describe", "node", node.Name), "NodeNotice")

	text := node.Must(t, gpuguard, "status")
	t.Log("\n" + text)
	assert.Regexp(t, own.DevicePath()+" +"+own.UUID+" +default/watched\n", text)
	assert.Contains(t, text, "default/outsider (privileged, outside the RuntimeClass)")
	assert.Regexp(t, `\n\[#+\.+_+\]\n`, text)
	assert.Regexp(t, `notify +in (1h59m\d+s|2h0m0s) +rack  \[2Jmove\n`, text)
	assert.NotContains(t, text, "\x1b")
	assert.Contains(t, node.Must(t, node.Run, "env", "TERM=xterm", "script", "--quiet", "--command", installtest.Program+" status", "/dev/null"), "\x1b[32menforce\x1b[0m")
	var status struct {
		Fence      struct{ GPUs []usage.GPU }
		Checkpoint struct{ Notices []struct{ Source string } }
	}
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, gpuguard, "status", "--output=json")), &status))
	require.Len(t, status.Fence.GPUs, len(node.GPUs))
	for _, gpu := range status.Fence.GPUs {
		assert.Equal(t, gpu.UUID == own.UUID, len(gpu.Pods) == 1 && gpu.Pods[0].Name == "watched" && gpu.Pods[0].Guarded)
	}
	assert.Len(t, status.Checkpoint.Notices, 1)

	metrics := awaitMetrics(t, loopback, "gpus_allocated 2", "guarded_pods 1", "unfenced_pods 1", `pulls_refused_total [1-9]`, "starts_refused_total 1",
		`notice_deadline_timestamp_seconds{source="notify"} .*`, `filesystem_floor_bytes{path=".*"} 1.47.*`)
	assert.NotContains(t, metrics, "watched", "no pod's name")
	lint := exec.CommandContext(t.Context(), node.Tool(t, "debian/usr/bin/promtool"), "check", "metrics")
	lint.Stdin = strings.NewReader(metrics)
	complaints, err := lint.CombinedOutput()
	require.NoError(t, err, string(complaints))
	for _, name := range regexp.MustCompile(`gpuguard_\w+`).FindAllString(read(t, "/usr/share/gpuguard/alerts.yaml"), -1) {
		assert.Contains(t, metrics, "\n"+name+" ")
	}

	// A read of a FIFO blocks, as one of a hung driver's files does.
	information := "/proc/driver/nvidia/gpus/" + own.BusID + "/information"
	node.Must(t, node.Run, "sh", "-c", `mv "$0" "$0.kept" && mkfifo "$0"`, information)
	awaitMetrics(t, loopback, "gpu_owners_known 0", "gate_up 1")
	assert.Regexp(t, "(?s)This is incomplete: .* do not answer.*Reserve: enforce", node.Must(t, gpuguard, "status"))
	node.Must(t, node.Run, "sh", "-c", `exec 3<>"$0" && mv "$0.kept" "$0"`, information)

	node.Must(t, gpuguard, "notify", "--cancel")
	awaitEvents(t, "reason=NodeNoticeEnded")
	job.AssertSavesOnDeletion(t)
	awaitMetrics(t, loopback, "checkpoint_signals_total 1", `pod_stops_total{cause="deletion"} 1`)

	// A port that is taken stops nothing, and is served once it is free.
	const open = "10.200.0.1:9480"
	squatter, err := new(net.ListenConfig).Listen(t.Context(), "tcp", open)
	require.NoError(t, err)
	replaceFile(t, paths.Config, "metrics.address = ':9480'")
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the old address to close", func() error {
		if _, err := scrape(t.Context(), loopback); err == nil {
			return errors.New("it answers")
		}
		return nil
	}))
	require.NoError(t, squatter.Close())
	awaitMetrics(t, open, "checkpoint_signals_total 1")
}

func TestTheExamplesAreValid(t *testing.T) {
	withPackage(t)
	withRuntimeClass(t)
	var values struct {
		Template map[string]any `json:"template"`
	}
	require.NoError(t, yaml.Unmarshal([]byte(read(t, node.Source("examples/actions-runner-values.yaml"))), &values))
	runner, err := json.Marshal(map[string]any{"apiVersion": "v1", "kind": "Pod", "metadata": map[string]any{"name": "runner"}, "spec": values.Template["spec"]})
	require.NoError(t, err)
	dir := writeFiles(t, map[string]string{"runner.json": string(runner)})
	assert.Equal(t, "pod/runner\njob.batch/train\n", node.Must(t, kubectl, "create", "--dry-run=server", "--validate=strict", "--output=name",
		"--filename", dir+"/runner.json", "--filename", node.Source("examples/training-job.yaml")))
}
