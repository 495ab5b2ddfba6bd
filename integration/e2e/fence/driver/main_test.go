// Package driver tests the agent's scan of a simulated NVIDIA driver, and gpuguard together with
// nvidia-container-runtime. The GPUs are simulated.
package driver

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
