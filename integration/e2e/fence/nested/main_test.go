// Package nested tests a pod's own Docker daemon, and the hooks, on simulated GPUs.
package nested

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
