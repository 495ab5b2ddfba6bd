//go:build slow

// Package kubernetes injects faults into a node with kubelet and an API server while pods start and stop.
// It also tests the node with the maximum number of pods.
package kubernetes

import (
	"flag"
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var (
	suite  node.Suite
	seed   = flag.Uint64("seed", 1, "random seed that chooses the faults and their timing")
	rounds = flag.Int("rounds", 50, "how many rounds of faults to run")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
