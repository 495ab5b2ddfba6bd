// Package why tests how gpuguard explains each kind of stop: in "gpuguard why",
// in Events, and in the container's log and termination message.
package why

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
