// Package fence compares start times with the fence off and on, in the same run, on simulated GPUs.
package fence

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.CgroupV2}) }
