//go:build vm

// Package vm tests the fence under systemd and its cgroup driver, in a virtual
// machine with simulated GPUs.
package vm

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.VM}) }
