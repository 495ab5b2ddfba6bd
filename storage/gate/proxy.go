// Package gate is kubelet's image service: a proxy for containerd's that lets
// a pull through only when there is space for it.
package gate

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/storage/api"
)

// NewPassthroughServer returns a server that forwards every call to upstream and reserves nothing.
func NewPassthroughServer(upstream *grpc.ClientConn) *grpc.Server {
	return proxy{upstream: upstream, handlers: api.Handlers{}}.server()
}

// ownError has the only code for which kubelet shows the bare message.
func ownError(err error) error { return status.Error(codes.Unknown, "gpuguard: "+err.Error()) }

// opaque is a message with no known fields. Protobuf keeps the unknown ones as
// they came, so it carries any call of any version of CRI untouched.
type opaque = emptypb.Empty

type proxy struct {
	upstream *grpc.ClientConn
	// handlers take the calls that are not merely forwarded.
	handlers api.Handlers
}

func (p proxy) server() *grpc.Server {
	api.PingMethod.Handle(p.handlers, func(context.Context, struct{}) (struct{}, error) { return struct{}{}, nil })
	clients := newClientLog()
	api.ClientsMethod.Handle(p.handlers, clients.list)
	handle := func(_ any, client grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(client)
		if handler, found := p.handlers[method]; found {
			return handler(client)
		}
		return p.forward(client, method)
	}
	return grpc.NewServer(grpc.Creds(clients), grpc.UnknownServiceHandler(handle), grpc.MaxRecvMsgSize(containerd.MaxMessageSize))
}

// sender passes a call's request upstream. The client gets the reply to the last sending.
type sender func(context.Context) error

// onPull has around make each pull, and tells pulled of the image that it brings.
func (p proxy) onPull(around func(context.Context, *cri.PullImageRequest, sender) error, pulled func(imageID string)) {
	p.handlers[cri.ImageService_PullImage_FullMethodName] = func(client grpc.ServerStream) error {
		request, reply := &cri.PullImageRequest{}, &cri.PullImageResponse{}
		return p.exchange(client, request, reply, func(send sender) error {
			return around(client.Context(), request, func(ctx context.Context) error {
				err := send(ctx)
				if err == nil {
					pulled(reply.GetImageRef())
				}
				return err
			})
		})
	}
}

// onImageStatus tells found of each image that is reported to be there, and
// asks upstream again if found says that the answer no longer holds.
func (p proxy) onImageStatus(found func(ctx context.Context, imageID string) (holds bool)) {
	p.handlers[cri.ImageService_ImageStatus_FullMethodName] = func(client grpc.ServerStream) error {
		reply := &cri.ImageStatusResponse{}
		return p.exchange(client, &opaque{}, reply, func(send sender) error {
			err := send(client.Context())
			if err == nil && reply.GetImage() != nil && !found(client.Context(), reply.GetImage().GetId()) {
				err = send(client.Context())
			}
			return err
		})
	}
}

// onListImages lets edit change the images that are listed.
func (p proxy) onListImages(edit func(context.Context, []*cri.Image)) {
	p.handlers[cri.ImageService_ListImages_FullMethodName] = func(client grpc.ServerStream) error {
		reply := &cri.ListImagesResponse{}
		return p.exchange(client, &opaque{}, reply, func(send sender) error {
			err := send(client.Context())
			if err == nil {
				edit(client.Context(), reply.GetImages())
			}
			return err
		})
	}
}

// exchange relays a call that has one request and one reply.
func (p proxy) exchange(client grpc.ServerStream, request, reply proto.Message, around func(sender) error) error {
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	method, _ := grpc.MethodFromServerStream(client)
	var header, trailer metadata.MD
	err := around(func(ctx context.Context) error {
		return p.upstream.Invoke(withHeadersOf(ctx, client), method, request, reply, grpc.Header(&header), grpc.Trailer(&trailer))
	})
	client.SetTrailer(trailer)
	if headerErr := client.SetHeader(header); err != nil || headerErr != nil {
		return cmp.Or(err, headerErr)
	}
	return client.SendMsg(reply)
}

func withHeadersOf(ctx context.Context, client grpc.ServerStream) context.Context {
	headers, _ := metadata.FromIncomingContext(client.Context())
	maps.DeleteFunc(headers, func(key string, _ []string) bool { return strings.HasPrefix(key, ":") })
	return metadata.NewOutgoingContext(ctx, headers)
}

// forward relays a call of any shape.
func (p proxy) forward(client grpc.ServerStream, method string) error {
	ctx, cancel := context.WithCancel(client.Context())
	defer cancel()
	upstream, err := p.upstream.NewStream(withHeadersOf(ctx, client), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		// Any failure here also ends the replies, which carry the call's status.
		_ = relay(client, upstream)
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
