//go:build slow

// Package cgroupv2 has the faults and the cycles where the fence is a BPF program, through CRI alone.
package cgroupv2

import (
	"flag"
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var (
	suite  node.Suite
	seed   = flag.Uint64("seed", 1, "decides the faults and their moments")
	rounds = flag.Int("rounds", 60, "how many faults to run")
	cycles = flag.Int("cycles", 1000, "how many pods and containers to create and delete")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }
