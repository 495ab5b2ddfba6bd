package shim

import (
	"bytes"
	"context"
	"io"

	"github.com/containerd/containerd/api/types"
	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"google.golang.org/protobuf/proto"

	"github.com/gpuguard/gpuguard/internal/socket"
)

// shimManager adds to the short commands that the shim library runs: -info and delete.
type shimManager struct{ ctrshim.Shim }

// Info also takes the options of a handler with gpuguard's own runtime type.
func (a shimManager) Info(ctx context.Context, stdin io.Reader) (*types.RuntimeInfo, error) {
	input, err := io.ReadAll(stdin)
	if err != nil {
		return nil, err
	}
	options, err := decodeOptions(input)
	if err != nil {
		return nil, err
	}
	if input, err = proto.Marshal(options); err != nil {
		return nil, err
	}
	return a.Shim.Info(ctx, bytes.NewReader(input))
}

// Stop runs in the bundle after a pod, or after each of its containers, whether or not the shim is alive.
func (a shimManager) Stop(ctx context.Context, id string) (ctrshim.StopStatus, error) {
	if task, control, err := socketPaths(); err == nil {
		socket.RemoveIfDead(ctx, task)
		socket.RemoveIfDead(ctx, control)
	}
	return a.Shim.Stop(ctx, id)
}
