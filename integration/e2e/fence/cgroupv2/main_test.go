// Package cgroupv2 tests the fence on cgroup v2, with simulated GPUs. The node has no kubelet, so the tests
// call CRI directly.
package cgroupv2

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }
