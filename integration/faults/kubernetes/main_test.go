//go:build slow

// Package kubernetes breaks the parts of a whole node while pods come and go, and fills it with pods.
package kubernetes

import (
	"flag"
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var (
	suite  node.Suite
	seed   = flag.Uint64("seed", 1, "decides the faults and their moments")
	rounds = flag.Int("rounds", 50, "how many rounds of faults to run")
)

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
