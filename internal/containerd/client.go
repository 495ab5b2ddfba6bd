// Package containerd connects to containerd, reads the daemon's configuration, and
// lists its runtime handlers and pods.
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

// MaxMessageSize is the limit that kubelet and containerd both set.
const MaxMessageSize = 16 << 20

// Dial returns a connection that is back within a second of containerd's restart.
func Dial(socket string) (*grpc.ClientConn, error) {
	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = 100*time.Millisecond, 500*time.Millisecond
	return grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 20 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxMessageSize)),
	)
}

// SnapshotRoot returns the directory that kubelet takes for its image filesystem.
func SnapshotRoot(ctx context.Context, conn *grpc.ClientConn) (string, error) {
	info, err := cri.NewImageServiceClient(conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	if err != nil {
		return "", err
	}
	if len(info.GetImageFilesystems()) == 0 {
		return "", errors.New("containerd names no image filesystem")
	}
	return info.GetImageFilesystems()[0].GetFsId().GetMountpoint(), nil
}
