//go:build vm

// Package power tests a shutdown and a power cut, in a virtual machine that boots several times.
package power

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.VM}) }
