// Package api is the control protocol between gpuguard's processes.
package api

import (
	"context"
	"net"

	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Call connects to a control socket, runs call, and closes the connection. Connections are not
// reused, because calls are rare and either process may have restarted since the previous call.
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

// NewPod converts a pod's namespace, name and UID to their protobuf message.
func NewPod(pod workload.Pod) *Pod {
	return &Pod{Namespace: pod.Namespace, Name: pod.Name, Uid: pod.UID}
}

// Workload is the inverse of [NewPod].
func (p *Pod) Workload() workload.Pod {
	return workload.Pod{Namespace: p.GetNamespace(), Name: p.GetName(), UID: p.GetUid()}
}
