// Package gate tests that kubelet keeps a working image service when the gate or containerd fails. It also tests how
// the gate finds kubelet's eviction thresholds, and the image verifier.
package gate

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

const mb = 1_000_000

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
