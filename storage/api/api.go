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

// methodPrefix is the start of the full gRPC name of every method.
const methodPrefix = "/gpuguard.gate.v1.Gate/"

// ErrNoGate is returned by [Method.Call] if the gate's socket is unreachable.
var ErrNoGate = errors.New("the gate is not running")

// Method is the name of one RPC, together with the types of its request and its reply.
type Method[Request, Reply any] string

// Handler serves one RPC.
type Handler func(grpc.ServerStream) error

// Handlers maps the full gRPC name of each method to its handler.
type Handlers map[string]Handler

// PingMethod does nothing. A reply shows that the gate is still serving requests.
const PingMethod Method[struct{}, struct{}] = "Ping"

func (m Method[Request, Reply]) fullName() string {
	return methodPrefix + string(m)
}

// Handle registers serve in handlers as the implementation of the method.
func (m Method[Request, Reply]) Handle(handlers Handlers, serve func(context.Context, Request) (Reply, error)) {
	handlers[m.fullName()] = func(stream grpc.ServerStream) error {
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
			// The error may have a gRPC code from containerd, such as Unavailable. Replace the code, so that
			// the client does not mistake it for the state of the gate.
			return status.Error(codes.Unknown, err.Error())
		}

		data, err := json.Marshal(reply)
		if err != nil {
			return err
		}
		return stream.SendMsg(wrapperspb.Bytes(data))
	}
}

// Call connects to the gate at the given socket, and calls the method.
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
	err = conn.Invoke(ctx, m.fullName(), wrapperspb.Bytes(data), message)
	switch status.Code(err) {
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
