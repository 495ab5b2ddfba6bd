// Package gate tests that kubelet keeps its image service, whatever befalls the gate, and the verifier.
package gate

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

const mb = 1_000_000

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
