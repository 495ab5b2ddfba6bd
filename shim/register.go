package shim

import (
	"context"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
)

// RegisterTTRPC serves the wrapper, not the stock service inside it. Versions 2
// and 3 of the task API are the same on the wire but for the service's name,
// and containerd uses the one that start replied with.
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

func ttrpcMethod[Request, Response any](call func(context.Context, *Request) (Response, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var request Request
		if err := unmarshal(&request); err != nil {
			return nil, err
		}
		return call(ctx, &request)
	}
}
