//go:build slow

// Package conformance holds gpuguard to the stock runtime's results in cri-tools' critest.
package conformance

import (
	"cmp"
	"encoding/json"
	"flag"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

var (
	suite node.Suite
	focus = flag.String("focus", "", "run only the specs that match this")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }

const (
	passed = "passed"
	failed = "failed"
	// leftOut are the specs that need a fixed digest, which no stand-in can have, and those
	// that would load a profile into the machine's kernel.
	leftOut = `public image with digest|AppArmor`
)

type result struct {
	State   string
	Failure struct{ Message string }
}

// critest returns the result of each spec, by its name.
func critest(t *testing.T, n *node.Node, handler node.Runtime, imageSocket string) map[string]result {
	t.Helper()
	report := filepath.Join(t.TempDir(), "report.json")
	command := exec.CommandContext(t.Context(), node.Tool(t, "bin/critest"),
		"-runtime-endpoint=unix://"+node.ContainerdSocket, "-image-endpoint=unix://"+imageSocket, "-runtime-handler="+string(handler),
		"-ginkgo.json-report="+report, "-ginkgo.seed=1", "-ginkgo.skip="+leftOut, "-ginkgo.focus="+cmp.Or(*focus, "."))
	// It fails if any spec does.
	output, _ := command.CombinedOutput()
	text, err := os.ReadFile(report)
	require.NoError(t, err, "%s", output)
	var suites []struct {
		SpecReports []struct {
			result

			ContainerHierarchyTexts    []string
			LeafNodeType, LeafNodeText string
		}
	}
	require.NoError(t, json.Unmarshal(text, &suites))
	results := map[string]result{}
	for _, spec := range suites[0].SpecReports {
		name := strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")
		if spec.LeafNodeType == "It" && !strings.Contains(name, "benchmark") {
			require.NotContains(t, results, name)
			results[name] = spec.result
		}
	}
	sweep(t, n)
	return results
}

// sweep removes what failed specs have left, and the images, so that the next run pulls them too.
func sweep(t *testing.T, n *node.Node) {
	t.Helper()
	sandboxes, err := n.Runtime.ListPodSandbox(t.Context(), &cri.ListPodSandboxRequest{})
	require.NoError(t, err)
	for _, sandbox := range sandboxes.GetItems() {
		_, err := n.Runtime.RemovePodSandbox(t.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		require.NoError(t, err)
	}
	require.NoError(t, n.RemoveImages(t.Context()))
}

func TestCritestFindsNoDifference(t *testing.T) {
	n := suite.Node(t)
	// It would remove the pods, which it does not know.
	n.Kubelet.KillFor(t)
	pushStandIns(t, n)
	n.RouteToPods(t)
	stock := critest(t, n, node.Stock, node.ContainerdSocket)
	guarded := critest(t, n, node.Guarded, paths.GateSocket)

	require.Len(t, guarded, len(stock))
	counts := map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(stock)) {
		want, got := stock[name], guarded[name]
		counts[want.State]++
		if assert.Equal(t, want.State, got.State, "%s\nstock: %s\ngpuguard: %s", name, want.Failure.Message, got.Failure.Message) && want.State == failed {
			t.Logf("%s on both: %s: %.500q", want.State, name, want.Failure.Message)
		}
	}
	t.Log("on the stock runtime:", counts)
	assert.Greater(t, counts[passed], 10*counts[failed], "a node that fails much on both shows nothing")
	n.RequireNoLeftovers(t)
}
