package shim

import (
	"context"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
)

// RegisterTTRPC registers this service, not the upstream service that it wraps, for versions 2
// and 3 of the task API. On the wire the two versions differ only in the service name.
// containerd uses the version that the "start" command replied with.
func (s *service) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTTRPCTaskService(server, s)
	server.RegisterService("containerd.task.v2.Task", &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		"Checkpoint": ttrpcMethod(s.Checkpoint),
		"CloseIO":    ttrpcMethod(s.CloseIO),
		"Connect":    ttrpcMethod(s.Connect),
		"Create":     ttrpcMethod(s.Create),
		"Delete":     ttrpcMethod(s.Delete),
		"Exec":       ttrpcMethod(s.Exec),
		"Kill":       ttrpcMethod(s.Kill),
		"Pause":      ttrpcMethod(s.Pause),
		"Pids":       ttrpcMethod(s.Pids),
		"ResizePty":  ttrpcMethod(s.ResizePty),
		"Resume":     ttrpcMethod(s.Resume),
		"Shutdown":   ttrpcMethod(s.Shutdown),
		"Start":      ttrpcMethod(s.Start),
		"State":      ttrpcMethod(s.State),
		"Stats":      ttrpcMethod(s.Stats),
		"Update":     ttrpcMethod(s.Update),
		"Wait":       ttrpcMethod(s.Wait),
	}})
	return nil
}

// ttrpcMethod converts a typed service method to a [ttrpc.Method].
func ttrpcMethod[Request, Response any](call func(context.Context, *Request) (Response, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var request Request
		if err := unmarshal(&request); err != nil {
			return nil, err
		}
		return call(ctx, &request)
	}
}
