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

// ImageServiceOnly returns a proxy for CRI's image service and nothing else, which shows each pull to a function.
func ImageServiceOnly(upstream *grpc.ClientConn, see func(*cri.PullImageRequest)) *grpc.Server {
	return grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, client grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(client)
		if !strings.HasPrefix(method, "/runtime.v1.ImageService/") {
			return status.Error(codes.Unimplemented, method)
		}
		var request proto.Message = &emptypb.Empty{}
		pull := &cri.PullImageRequest{}
		if method == cri.ImageService_PullImage_FullMethodName {
			request = pull
			defer see(pull)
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
