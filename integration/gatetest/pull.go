package gatetest

import (
	"context"
	"errors"
	"testing"
	"time"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/node"
)

// Pull pulls an image from the node's registry through the gate.
func (g Gate) Pull(ctx context.Context, name string) error {
	request := &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image(name)}}
	_, err := g.Client.PullImage(ctx, request, grpc.WaitForReady(true))
	return err
}

// BackgroundPull is a pull that runs in its own goroutine.
type BackgroundPull struct {
	// Cancel cancels the pull.
	Cancel context.CancelFunc

	// done is closed after err has been set.
	done chan struct{}
	err  error
}

// StartPull starts a pull through the gate in the background. The pull is cancelled when the test ends.
func (g Gate) StartPull(t *testing.T, name string) *BackgroundPull {
	t.Helper()
	return Background(t, func(ctx context.Context) error { return g.Pull(ctx, name) })
}

// Background runs any pull function in the background. The pull is cancelled when the test ends.
func Background(t *testing.T, pull func(context.Context) error) *BackgroundPull {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	p := &BackgroundPull{Cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.err = pull(ctx)
	}()
	t.Cleanup(func() { <-p.done })
	return p
}

// Wait waits for the pull to finish and returns its error. It gives up after [node.Timeout].
func (p *BackgroundPull) Wait() error {
	select {
	case <-p.done:
		return p.err
	case <-time.After(node.Timeout()):
		return errors.New("timed out waiting for the pull to finish")
	}
}
