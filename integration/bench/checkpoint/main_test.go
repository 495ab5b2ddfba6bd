// Package checkpoint measures how soon a notice reaches the jobs, and what waiting for one costs. The clouds are simulated.
package checkpoint

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
