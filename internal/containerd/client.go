// Package containerd connects to containerd, reads the daemon's config, and
// lists its runtime handlers, its pods and gpuguard's running shims.
package containerd

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// MaxMessageSize is the gRPC message size limit that both kubelet and containerd use.
const MaxMessageSize = 16 << 20

const (
	reconnectBaseDelay = 100 * time.Millisecond
	reconnectMaxDelay  = 500 * time.Millisecond
	minConnectTimeout  = 20 * time.Second
)

// Dial returns a gRPC connection to a Unix socket. After the server restarts, it reconnects within a second.
func Dial(socket string) (*grpc.ClientConn, error) {
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay = reconnectBaseDelay
	reconnect.MaxDelay = reconnectMaxDelay
	return grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: minConnectTimeout}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxMessageSize)),
	)
}

// SnapshotRoot returns the directory that containerd reports to kubelet as its image filesystem (imagefs).
func SnapshotRoot(ctx context.Context, conn *grpc.ClientConn) (string, error) {
	info, err := cri.NewImageServiceClient(conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	if err != nil {
		return "", err
	}
	if len(info.GetImageFilesystems()) == 0 {
		return "", errors.New("containerd reports no image filesystem")
	}
	return info.GetImageFilesystems()[0].GetFsId().GetMountpoint(), nil
}
