package gate

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/storage/api"
)

func serve(t *testing.T, server *grpc.Server) *grpc.ClientConn {
	t.Helper()
	path := filepath.Join(t.TempDir(), "s")
	listener, err := socket.Listen(t.Context(), path)
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := containerd.Dial(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return conn
}

// echo stands for a later CRI: it streams each request back, and then fails.
func echo(_ any, stream grpc.ServerStream) error {
	headers, _ := metadata.FromIncomingContext(stream.Context())
	stream.SetTrailer(metadata.MD{"seen": headers.Get("sent")})
	if err := relay(stream, stream); err != nil {
		return err
	}
	return status.Error(codes.DataLoss, "upstream's own words")
}

func TestUnknownCallsPassUntouched(t *testing.T) {
	gate := serve(t, NewPassthroughServer(serve(t, grpc.NewServer(grpc.UnknownServiceHandler(echo)))))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "sent", "header")
	stream, err := gate.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/runtime.v9.ImageService/Future")
	require.NoError(t, err)
	reply := &wrapperspb.StringValue{}
	for _, text := range []string{"one", "two"} {
		require.NoError(t, stream.SendMsg(wrapperspb.String(text)))
		require.NoError(t, stream.RecvMsg(reply))
		assert.Equal(t, text, reply.GetValue())
	}
	require.NoError(t, stream.CloseSend())
	require.ErrorIs(t, stream.RecvMsg(reply), status.Error(codes.DataLoss, "upstream's own words"))
	assert.Equal(t, []string{"header"}, stream.Trailer().Get("seen"))
}

func TestOnPullReturnsTheHandlersErrorOrUpstreams(t *testing.T) {
	p := proxy{upstream: serve(t, grpc.NewServer(grpc.UnknownServiceHandler(echo))), handlers: api.Handlers{}}
	handlePull := func(ctx context.Context, request *cri.PullImageRequest, send sender) error {
		if request.GetImage().GetImage() == "huge" {
			return ownError(errors.New("no space"))
		}
		return send(ctx)
	}
	p.onPull(handlePull, func(imageID string) { t.Errorf("image %q was reported as pulled", imageID) })
	gate := serve(t, p.server())
	pull := func(image string) error {
		request := &cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}
		return gate.Invoke(t.Context(), cri.ImageService_PullImage_FullMethodName, request, &opaque{})
	}
	require.ErrorIs(t, pull("huge"), status.Error(codes.Unknown, "gpuguard: no space"))
	require.Equal(t, codes.DataLoss, status.Code(pull("small")))
}
