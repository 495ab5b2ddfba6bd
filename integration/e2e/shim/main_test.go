// Package shim tests that gpuguard's shim behaves like containerd's runc shim, and how it handles bad input.
package shim

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
