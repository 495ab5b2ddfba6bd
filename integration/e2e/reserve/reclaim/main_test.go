// Package reclaim tests how the gate weighs a pull against images and pods.
package reclaim

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

const mb = 1_000_000

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
