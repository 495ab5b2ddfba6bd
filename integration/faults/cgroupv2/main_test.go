//go:build slow

// Package cgroupv2 runs fault injection tests and load tests on cgroup v2, where the fence is a BPF program.
// The node has no kubelet, so the tests call CRI directly.
package cgroupv2

import (
	"flag"
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var (
	suite  node.Suite
	seed   = flag.Uint64("seed", 1, "random seed that chooses the faults and their timing")
	rounds = flag.Int("rounds", 60, "how many faults to inject")
	cycles = flag.Int("cycles", 1000, "how many pods and containers to create and delete")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }
