// Package driver tests the agent's scan of a stand-in driver, and NVIDIA's own runtime, on simulated GPUs.
package driver

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
