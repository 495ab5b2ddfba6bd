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
		"Checkpoint": method(s.Checkpoint),
		"CloseIO":    method(s.CloseIO),
		"Connect":    method(s.Connect),
		"Create":     method(s.Create),
		"Delete":     method(s.Delete),
		"Exec":       method(s.Exec),
		"Kill":       method(s.Kill),
		"Pause":      method(s.Pause),
		"Pids":       method(s.Pids),
		"ResizePty":  method(s.ResizePty),
		"Resume":     method(s.Resume),
		"Shutdown":   method(s.Shutdown),
		"Start":      method(s.Start),
		"State":      method(s.State),
		"Stats":      method(s.Stats),
		"Update":     method(s.Update),
		"Wait":       method(s.Wait),
	}})
	return nil
}

func method[Request, Response any](call func(context.Context, *Request) (Response, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		var request Request
		if err := unmarshal(&request); err != nil {
			return nil, err
		}
		return call(ctx, &request)
	}
}
