// Package checkpoint tests the stop sequence under kubelet.
package checkpoint

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Kubernetes) }
