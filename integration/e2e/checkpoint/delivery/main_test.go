// Package delivery tests that the checkpoint signal reaches the workload: under
// init processes, launchers and nested Docker, next to sidecars, and when
// containerd is down.
package delivery

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
