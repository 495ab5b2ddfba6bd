// Package admission tests how the gate estimates the size of a pull, reserves disk space for it, and cancels it.
package admission

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

const mb = 1_000_000

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
