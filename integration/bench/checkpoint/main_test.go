// Package checkpoint measures how long a notice takes to reach the workloads, and how much CPU and
// memory gpuguard uses while it waits for a notice. The clouds are simulated.
package checkpoint

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
