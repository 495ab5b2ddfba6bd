// Package allocation tests each way in which kubelet hands out GPUs on simulated GPUs.
package allocation

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
