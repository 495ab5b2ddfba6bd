// Package gatetest drives the gate of a test node as kubelet does.
package gatetest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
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
	// ImageSize is the blob of [Gate.Push]. A pull needs twice that.
	ImageSize = 50 * mb
	// RoomForOne is room for one such image, and not for two.
	RoomForOne = 145 * mb
	// Refused is in every refusal.
	Refused = "does not fit on this node"
)

// Gate is a node, seen through its gate.
type Gate struct {
	*node.Node

	Client cri.ImageServiceClient
}

// New returns the gate of a node that has the base image, and empties the disk when the test ends.
func New(t *testing.T, n *node.Node) Gate {
	t.Helper()
	n.ClearDiskPressureLater(t)
	conn, err := containerd.Dial(paths.GateSocket)
	require.NoError(t, err)
	t.Cleanup(func() {
		n.Registry.Intercept(nil)
		assert.NoError(t, conn.Close())
	})
	g := Gate{n, cri.NewImageServiceClient(conn)}
	// The last test may have restarted containerd.
	g.AwaitContainerd(t)
	return g
}

// AwaitContainerd waits until a pull goes through the gate, as after a restart of containerd.
func (g Gate) AwaitContainerd(t *testing.T) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to reconnect", func() error { return g.Pull(t.Context(), "base") }))
}

// LeaveSpaceForPulls fills the disk until so many bytes are left over the floor and the margin.
func (g Gate) LeaveSpaceForPulls(t *testing.T, bytes int64) {
	t.Helper()
	room := g.Status(t).Filesystems[0].Bytes
	require.NoError(t, g.LeaveFree(float64(room.Threshold+room.Margin+bytes)/float64(room.Capacity)))
}

// Pull pulls an image of the node's registry.
func (g Gate) Pull(ctx context.Context, name string) error {
	_, err := g.Client.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image(name)}}, grpc.WaitForReady(true))
	return err
}

// Push stores an image with a new layer of [ImageSize].
func (g Gate) Push(t *testing.T, name string) registry.Layer {
	t.Helper()
	return g.PushSized(t, name, ImageSize)
}

// PushSized stores an image with a new layer of random bytes.
func (g Gate) PushSized(t *testing.T, name string, size int64) registry.Layer {
	t.Helper()
	layer, err := incident.PushRandomImage(g.Node, name, size)
	require.NoError(t, err)
	return layer
}

// Has returns those of some images that the node has. It asks containerd, so that none counts as asked for.
func (g Gate) Has(t *testing.T, names ...string) []string {
	t.Helper()
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		reply, err := g.Images.ImageStatus(t.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: node.Image(name)}})
		require.NoError(t, err)
		return reply.GetImage() == nil
	})
}

// Status returns what gpuguard status prints.
func (Gate) Status(t *testing.T) api.Status {
	t.Helper()
	var output struct{ Reserve api.Status }
	require.NoError(t, json.Unmarshal([]byte(node.Must(t, node.Run, "gpuguard", "status", "-o", "json")), &output))
	return output.Reserve
}

// AwaitStatus waits for a status that passes a check.
func (g Gate) AwaitStatus(t *testing.T, what string, check func(api.Status) bool) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), what, func() error {
		if status := g.Status(t); !check(status) {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	}))
}

// Estimate returns what gpuguard estimate prints.
func (Gate) Estimate(t *testing.T, name string, flags ...string) (quote api.EstimateResponse) {
	t.Helper()
	output := node.Must(t, node.Run, slices.Concat([]string{"gpuguard", "estimate", "-o", "json"}, flags, []string{node.Image(name)})...)
	require.NoError(t, json.Unmarshal([]byte(output), &quote))
	return quote
}

// RequireAboveThreshold fails the test if the disk is at any time seen under kubelet's threshold.
func (g Gate) RequireAboveThreshold(t *testing.T) {
	t.Helper()
	floor, lowest := g.Status(t).Filesystems[0].Bytes.Threshold, WatchDisk(t.Context(), g.Node)
	t.Cleanup(func() {
		t.Logf("the disk came within %d MB of the floor", (lowest()-floor)/mb)
		assert.GreaterOrEqual(t, lowest(), floor)
	})
}

// WatchDisk follows the disk until ctx ends. The result gives the least that was free.
func WatchDisk(ctx context.Context, n *node.Node) (lowest func() int64) {
	var least atomic.Int64
	least.Store(1 << 62)
	look := func() int64 {
		if usage, err := n.Disk(); err == nil && usage.Available < least.Load() && ctx.Err() == nil {
			least.Store(usage.Available)
		}
		return least.Load()
	}
	go func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			look()
		}
	}()
	return look
}

// Pod returns a pod of an image, with an ephemeral-storage request unless that is 0.
func Pod(name, image string, request int64, command ...string) *corev1.Pod {
	container := node.Container("main", command...)
	container.Image = node.Image(image)
	if request > 0 {
		container.Resources.Requests = corev1.ResourceList{corev1.ResourceEphemeralStorage: *resource.NewQuantity(request, resource.DecimalSI)}
	}
	return node.Pod(name, node.Guarded, container)
}

// Pulling is a pull in the background.
type Pulling struct {
	Cancel context.CancelFunc

	ended chan struct{}
	err   error
}

// Begin starts a pull, which is cancelled when the test ends.
func (g Gate) Begin(t *testing.T, name string) *Pulling {
	t.Helper()
	return Background(t, func(ctx context.Context) error { return g.Pull(ctx, name) })
}

// Background starts a pull by any means.
func Background(t *testing.T, pull func(context.Context) error) *Pulling {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	p := &Pulling{Cancel: cancel, ended: make(chan struct{})}
	go func() {
		defer close(p.ended)
		p.err = pull(ctx)
	}()
	t.Cleanup(func() { <-p.ended })
	return p
}

// Wait returns the pull's outcome.
func (p *Pulling) Wait() error {
	select {
	case <-p.ended:
		return p.err
	case <-time.After(node.Timeout()):
		return errors.New("the pull has not ended")
	}
}
