// Package gatetest calls the gate of a test node in the same way as kubelet does.
package gatetest

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/api"
)

const (
	mb = 1_000_000
	// ImageSize is the size of the layer that [Gate.Push] creates. A pull needs twice as much space, because the node
	// stores both the blob and the unpacked layer.
	ImageSize = 50 * mb
	// SpaceForOneImage is enough free space to pull one image from [Gate.Push], but not two.
	SpaceForOneImage = 145 * mb
	// Refused is part of the error message of every refused pull.
	Refused = "does not fit on this node"
)

// Gate is a test node together with a client of the node's gate.
type Gate struct {
	*node.Node

	// Client calls the CRI image service through the gate's socket.
	Client cri.ImageServiceClient
}

// New connects to the node's gate and pulls the base image. When the test ends, it removes any registry interceptor
// and empties the node's disk.
func New(t *testing.T, n *node.Node) Gate {
	t.Helper()
	n.ClearDiskPressureLater(t)
	conn, err := containerd.Dial(paths.GateSocket)
	require.NoError(t, err)
	t.Cleanup(func() {
		n.Registry.Intercept(nil)
		assert.NoError(t, conn.Close())
	})

	g := Gate{Node: n, Client: cri.NewImageServiceClient(conn)}
	// The previous test may have restarted containerd.
	g.AwaitContainerd(t)
	return g
}

// AwaitContainerd waits until a pull through the gate succeeds. Call it after restarting containerd.
func (g Gate) AwaitContainerd(t *testing.T) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to reconnect", func() error {
		return g.Pull(t.Context(), "base")
	}))
}

// Push pushes an image with a new layer of [ImageSize] random bytes, and returns that layer.
func (g Gate) Push(t *testing.T, name string) registry.Layer {
	t.Helper()
	return g.PushSized(t, name, ImageSize)
}

// PushSized pushes an image with a new layer of size random bytes, and returns that layer.
func (g Gate) PushSized(t *testing.T, name string, size int64) registry.Layer {
	t.Helper()
	layer, err := incident.PushRandomImage(g.Node, name, size)
	require.NoError(t, err)
	return layer
}

// PresentImages returns the names of the given images that are present on the node. It queries containerd directly, because
// the gate would count the query as a use of the image.
func (g Gate) PresentImages(t *testing.T, names ...string) []string {
	t.Helper()
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		request := &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image(name)}}
		response, err := g.Images.ImageStatus(t.Context(), request)
		require.NoError(t, err)
		return response.GetImage() == nil
	})
}

// Status runs "gpuguard status" and returns the Reserve section of its output.
func (Gate) Status(t *testing.T) api.Status {
	t.Helper()
	output := node.Must(t, node.Run, "gpuguard", "status", "-o", "json")
	var status struct{ Reserve api.Status }
	require.NoError(t, json.Unmarshal([]byte(output), &status))
	return status.Reserve
}

// AwaitStatus waits until check returns true for the gate's status. what describes the condition in a failure message.
func (g Gate) AwaitStatus(t *testing.T, what string, check func(api.Status) bool) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), what, func() error {
		if status := g.Status(t); !check(status) {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	}))
}

// Estimate runs "gpuguard estimate" for an image in the node's registry, and returns the parsed output.
func (Gate) Estimate(t *testing.T, name string, flags ...string) api.EstimateResponse {
	t.Helper()
	command := slices.Concat([]string{"gpuguard", "estimate", "-o", "json"}, flags, []string{node.Image(name)})
	output := node.Must(t, node.Run, command...)
	var estimate api.EstimateResponse
	require.NoError(t, json.Unmarshal([]byte(output), &estimate))
	return estimate
}

// Pod returns a pod with one container, "main", that runs the given image. If storageRequest is positive, the
// container requests that many bytes of ephemeral storage.
func Pod(name, image string, storageRequest int64, command ...string) *corev1.Pod {
	container := node.Container("main", command...)
	container.Image = node.Image(image)
	if storageRequest > 0 {
		container.Resources.Requests = corev1.ResourceList{
			corev1.ResourceEphemeralStorage: *resource.NewQuantity(storageRequest, resource.DecimalSI),
		}
	}
	return node.Pod(name, node.Guarded, container)
}
