// Package bench measures what gpuguard costs, side by side in one run, on simulated GPUs.
package bench

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.CgroupV2) }
