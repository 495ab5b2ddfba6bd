package podresources

import (
	"testing"

	"github.com/stretchr/testify/require"
	podresourcesv1 "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuguard/gpuguard/internal/workload"
)

func TestAllocationsOfRequiresExactlyOneMatchingPod(t *testing.T) {
	listing := []*podresourcesv1.PodResources{
		{Namespace: "ci", Name: "twice"},
		{Namespace: "ci", Name: "twice"},
		{Namespace: "other", Name: "absent"},
	}
	_, err := allocationsOf(listing, workload.Pod{Namespace: "ci", Name: "twice"})
	require.EqualError(t, err, "kubelet lists 2 pods named ci/twice")
	_, err = allocationsOf(listing, workload.Pod{Namespace: "ci", Name: "absent"})
	require.EqualError(t, err, "kubelet lists 0 pods named ci/absent")
}
