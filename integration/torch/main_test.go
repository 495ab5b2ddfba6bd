//go:build torch

// Package torch runs the recipes on real PyTorch, Lightning and Transformers, on the CPU.
package torch

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/node"
)

var suite node.Suite

func TestMain(m *testing.M) { suite.Run(m, node.Options{Kind: node.Kubernetes}) }
