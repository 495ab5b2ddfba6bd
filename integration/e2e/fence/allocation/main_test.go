// Package allocation tests each way in which kubelet allocates GPUs to a container. The GPUs are simulated.
package allocation

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
