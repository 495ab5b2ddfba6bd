package gatetest

import (
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ImageServiceOnly returns a gRPC proxy that forwards calls of the CRI image service to upstream, and rejects all other
// calls. It calls onPull with each PullImage request after it has handled the request.
func ImageServiceOnly(upstream *grpc.ClientConn, onPull func(*cri.PullImageRequest)) *grpc.Server {
	return grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, client grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(client)
		if !strings.HasPrefix(method, "/runtime.v1.ImageService/") {
			return status.Error(codes.Unimplemented, method)
		}

		// An Empty message keeps unknown fields, so it can carry any request or reply unchanged.
		var request proto.Message = &emptypb.Empty{}
		pull := &cri.PullImageRequest{}
		if method == cri.ImageService_PullImage_FullMethodName {
			request = pull
			defer onPull(pull)
		}

		reply := &emptypb.Empty{}
		if err := client.RecvMsg(request); err != nil {
			return err
		}
		if err := upstream.Invoke(client.Context(), method, request, reply); err != nil {
			return err
		}
		return client.SendMsg(reply)
	}))
}
