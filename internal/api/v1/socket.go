// Package api is the control protocol between gpuguard's processes.
package api

import (
	"context"
	"net"

	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Call connects to a control socket for the length of one function. Calls
// are rare, and either end may have been restarted since the last.
func Call[T any](ctx context.Context, socket string, call func(*ttrpc.Client) (T, error)) (T, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		var zero T
		return zero, err
	}
	client := ttrpc.NewClient(conn)
	defer client.Close()
	return call(client)
}

// NewPod puts a pod's name on the wire.
func NewPod(pod workload.Pod) *Pod {
	return &Pod{Namespace: pod.Namespace, Name: pod.Name, Uid: pod.UID}
}

// Workload is the inverse of [NewPod].
func (p *Pod) Workload() workload.Pod {
	return workload.Pod{Namespace: p.GetNamespace(), Name: p.GetName(), UID: p.GetUid()}
}
