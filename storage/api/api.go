// Package api is the protocol between the gate and gpuguard's own commands.
// Its calls go over the gate's socket, as JSON inside gRPC.
//
// The package declares all of its own types. gpuguard-verifier imports it, and must not
// link the Kubernetes and containerd libraries that the gate's other packages use.
package api

import (
	"context"
	"encoding/json"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const service = "/gpuguard.gate.v1.Gate/"

// ErrNoGate means that no gate answered.
var ErrNoGate = errors.New("the gate is not running")

// Method is one call.
type Method[Request, Reply any] string

// Handler serves a call.
type Handler func(grpc.ServerStream) error

// Handlers are calls by their full names.
type Handlers map[string]Handler

// PingMethod does nothing, to show that the gate still serves.
const PingMethod Method[struct{}, struct{}] = "Ping"

// Handle has serve answer the method.
func (m Method[Request, Reply]) Handle(handlers Handlers, serve func(context.Context, Request) (Reply, error)) {
	handlers[service+string(m)] = func(stream grpc.ServerStream) error {
		var request Request
		message := &wrapperspb.BytesValue{}
		if err := stream.RecvMsg(message); err != nil {
			return err
		}
		if err := json.Unmarshal(message.GetValue(), &request); err != nil {
			return err
		}
		reply, err := serve(stream.Context(), request)
		if err != nil {
			// A status from containerd must not pass for the gate's own.
			return status.Error(codes.Unknown, err.Error())
		}
		data, err := json.Marshal(reply)
		if err != nil {
			return err
		}
		return stream.SendMsg(wrapperspb.Bytes(data))
	}
}

// Call makes the call to the gate behind a socket.
func (m Method[Request, Reply]) Call(ctx context.Context, socket string, request Request) (reply Reply, err error) {
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return reply, err
	}
	defer conn.Close()
	data, err := json.Marshal(request)
	if err != nil {
		return reply, err
	}
	message := &wrapperspb.BytesValue{}
	switch err := conn.Invoke(ctx, service+string(m), wrapperspb.Bytes(data), message); status.Code(err) {
	case codes.OK:
		err = json.Unmarshal(message.GetValue(), &reply)
		return reply, err
	case codes.Unavailable:
		return reply, ErrNoGate
	case codes.DeadlineExceeded:
		return reply, errors.New("the gate did not answer in time")
	case codes.Unimplemented:
		return reply, errors.New("the gate does not serve this: it only forwards after repeated crashes; see its log")
	default:
		return reply, errors.New(status.Convert(err).Message())
	}
}
