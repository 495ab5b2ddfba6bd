//go:build slow

// Package conformance checks that critest, from cri-tools, gives the same results with gpuguard as with
// containerd's stock runc shim.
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
	focus = flag.String("focus", "", "run only the specs that match this regular expression")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }

// The states of a spec in Ginkgo's report.
const (
	statePassed = "passed"
	stateFailed = "failed"
)

// skippedSpecs matches the specs that pull an image by a fixed digest, which a locally built image cannot
// have, and the specs that would load an AppArmor profile into the host's kernel.
const skippedSpecs = `public image with digest|AppArmor`

// specResult is the outcome of one spec in Ginkgo's JSON report.
type specResult struct {
	State   string
	Failure struct{ Message string }
}

// suiteReport holds the fields of Ginkgo's JSON report that the test uses.
type suiteReport struct {
	SpecReports []struct {
		specResult

		ContainerHierarchyTexts []string
		LeafNodeType            string
		LeafNodeText            string
	}
}

// runCritest runs critest against a runtime handler and an image service. It returns the results by spec name.
func runCritest(t *testing.T, n *node.Node, handler node.Runtime, imageSocket string) map[string]specResult {
	t.Helper()
	reportPath := filepath.Join(t.TempDir(), "report.json")
	command := exec.CommandContext(t.Context(), node.Tool(t, "bin/critest"),
		"-runtime-endpoint=unix://"+node.ContainerdSocket,
		"-image-endpoint=unix://"+imageSocket,
		"-runtime-handler="+string(handler),
		"-ginkgo.json-report="+reportPath,
		"-ginkgo.seed=1",
		"-ginkgo.skip="+skippedSpecs,
		"-ginkgo.focus="+cmp.Or(*focus, "."),
	)
	// Ignore the exit status: critest fails if any spec fails, and some specs fail on the stock runtime too.
	output, _ := command.CombinedOutput()

	text, err := os.ReadFile(reportPath)
	require.NoError(t, err, "%s", output)
	var reports []suiteReport
	require.NoError(t, json.Unmarshal(text, &reports))
	results := map[string]specResult{}
	for _, spec := range reports[0].SpecReports {
		name := strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")
		if spec.LeafNodeType == "It" && !strings.Contains(name, "benchmark") {
			require.NotContains(t, results, name)
			results[name] = spec.specResult
		}
	}

	removePodsAndImages(t, n)
	return results
}

// removePodsAndImages removes the pods that failed specs have left behind. It also removes the images, so
// that the next run of critest has to pull them too.
func removePodsAndImages(t *testing.T, n *node.Node) {
	t.Helper()
	sandboxes, err := n.Runtime.ListPodSandbox(t.Context(), &cri.ListPodSandboxRequest{})
	require.NoError(t, err)
	for _, sandbox := range sandboxes.GetItems() {
		_, err := n.Runtime.RemovePodSandbox(t.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		require.NoError(t, err)
	}
	require.NoError(t, n.RemoveImages(t.Context()))
}

func TestCritestResultsMatchTheStockRuntime(t *testing.T) {
	n := suite.Node(t)
	// Kubelet would remove critest's pods, because it did not create them.
	n.Kubelet.KillForTest(t)
	pushSubstituteImages(t, n)
	n.RouteToPods(t)
	stock := runCritest(t, n, node.Stock, node.ContainerdSocket)
	guarded := runCritest(t, n, node.Guarded, paths.GateSocket)

	require.Len(t, guarded, len(stock))
	countByState := map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(stock)) {
		want, got := stock[name], guarded[name]
		countByState[want.State]++
		sameState := assert.Equal(t, want.State, got.State,
			"%s\nstock: %s\ngpuguard: %s", name, want.Failure.Message, got.Failure.Message)
		if sameState && want.State == stateFailed {
			t.Logf("%s on both runtimes: %s: %.500q", want.State, name, want.Failure.Message)
		}
	}
	t.Log("results on the stock runtime:", countByState)
	assert.Greater(t, countByState[statePassed], 10*countByState[stateFailed],
		"too many specs fail on the stock runtime for the comparison to be meaningful")
	n.RequireNoLeftovers(t)
}
