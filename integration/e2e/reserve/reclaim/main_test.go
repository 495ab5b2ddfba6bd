// Package reclaim tests how the gate removes unused images to free space for a pull, and how it accounts for the
// disk space that pods request and use.
package reclaim

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

const mb = 1_000_000

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
