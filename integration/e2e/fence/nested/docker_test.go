package nested

import (
	"testing"

	"github.com/gpuguard/gpuguard/integration/fencetest"
)

func TestNestedDocker(t *testing.T) {
	fencetest.NestedDocker(t, fencetest.UnderKubelet(suite.Node(t)))
}
