// Package reserve tests the gate as kubelet's image service.
package reserve

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Kubernetes) }
