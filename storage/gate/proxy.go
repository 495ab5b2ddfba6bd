// Package gate is kubelet's image service: a proxy for containerd's that lets
// a pull through only when there is room for it.
package gate

import (
	"context"
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/imagestore"
)

// AdmitFunc judges a pull. It returns an error to refuse it, and otherwise a
// function to call when the pull has ended.
type AdmitFunc func(context.Context, *cri.PullImageRequest) (release func(), refusal error)

// NewServer returns a server that passes every call to upstream, and asks
// admit before each pull.
func NewServer(upstream *grpc.ClientConn, admit AdmitFunc) *grpc.Server {
	p := proxy{upstream: upstream, admit: admit}
	return grpc.NewServer(grpc.UnknownServiceHandler(p.handle), grpc.MaxRecvMsgSize(imagestore.MaxMessageSize))
}

// opaque is a message with no known fields. Protobuf keeps the unknown ones as
// they came, so it carries any call of any version of CRI untouched.
type opaque = emptypb.Empty

type proxy struct {
	upstream *grpc.ClientConn
	admit    AdmitFunc
}

func (p proxy) handle(_ any, client grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(client)
	if method != cri.ImageService_PullImage_FullMethodName {
		return p.forward(client, method, nil)
	}
	request := &cri.PullImageRequest{}
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	release, refusal := p.admit(client.Context(), request)
	if refusal != nil {
		// Kubelet shows the bare message only for this code.
		return status.Error(codes.Unknown, "gpuguard: "+refusal.Error())
	}
	defer release()
	return p.forward(client, method, request)
}

// forward relays one call. first is its first message, if that has been read.
func (p proxy) forward(client grpc.ServerStream, method string, first proto.Message) error {
	ctx, cancel := context.WithCancel(client.Context())
	defer cancel()
	headers, _ := metadata.FromIncomingContext(ctx)
	for key := range headers {
		if strings.HasPrefix(key, ":") {
			delete(headers, key)
		}
	}
	upstream, err := p.upstream.NewStream(metadata.NewOutgoingContext(ctx, headers), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		// Any failure here also ends the replies, which carry the call's status.
		if first == nil || upstream.SendMsg(first) == nil {
			_ = relay(client, upstream)
		}
		_ = upstream.CloseSend()
	}()
	if headers, err := upstream.Header(); err == nil {
		if err := client.SetHeader(headers); err != nil {
			return err
		}
	}
	err = relay(upstream, client)
	client.SetTrailer(upstream.Trailer())
	return err
}

func relay(from interface{ RecvMsg(any) error }, to interface{ SendMsg(any) error }) error {
	for {
		message := &opaque{}
		if err := from.RecvMsg(message); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := to.SendMsg(message); err != nil {
			return err
		}
	}
}
