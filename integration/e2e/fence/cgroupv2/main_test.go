// Package cgroupv2 tests the fence on cgroup v2, on simulated GPUs, through CRI and ctr.
package cgroupv2

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }
