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

// shimManager wraps the manager of containerd's runc shim. It extends two of the
// short-lived commands that the shim library runs: "-info" and "delete".
type shimManager struct{ ctrshim.Shim }

// Info implements "-info". It first translates the generic options that containerd
// sends for a handler with gpuguard's runtime type.
func (m shimManager) Info(ctx context.Context, stdin io.Reader) (*types.RuntimeInfo, error) {
	input, err := io.ReadAll(stdin)
	if err != nil {
		return nil, err
	}
	options, err := decodeOptions(input)
	if err != nil {
		return nil, err
	}
	translated, err := proto.Marshal(options)
	if err != nil {
		return nil, err
	}
	return m.Shim.Info(ctx, bytes.NewReader(translated))
}

// Stop implements "delete", and also removes the sockets that a crashed shim left behind.
// containerd runs the command in the bundle directory after a pod has ended, or after
// each of the pod's containers, so the shim may still be running.
func (m shimManager) Stop(ctx context.Context, id string) (ctrshim.StopStatus, error) {
	taskSocket, controlSocket, err := socketPaths()
	if err == nil {
		socket.RemoveIfDead(ctx, taskSocket)
		socket.RemoveIfDead(ctx, controlSocket)
	}
	return m.Shim.Stop(ctx, id)
}
