// Package nested tests container runtimes inside a pod, such as a Docker daemon, and gpuguard's OCI hooks.
// The GPUs are simulated.
package nested

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
