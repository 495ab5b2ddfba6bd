// Package imagestore asks containerd where it keeps images and what it has of them.
package imagestore

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	introspectionapi "github.com/containerd/containerd/api/services/introspection/v1"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/content"
	contentproxy "github.com/containerd/containerd/v2/core/content/proxy"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

const (
	criNamespace = "k8s.io"
	// MaxMessageSize is the limit that kubelet and containerd both set.
	MaxMessageSize = 16 << 20
	// defaultHostDirs is containerd's default registry config_path.
	defaultHostDirs = "/etc/containerd/certs.d:/etc/docker/certs.d"
)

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

// Store is containerd's image store, as CRI uses it.
type Store struct {
	ContentRoot, SnapshotRoot string
	// HostDirs are the directories of the registries' hosts.toml files.
	HostDirs []string

	snapshotter string
	content     content.Store
	snapshots   snapshotsapi.SnapshotsClient
}

// Open learns the store's layout, which a restart of containerd may change.
func Open(ctx context.Context, conn *grpc.ClientConn) (*Store, error) {
	snapshotRoot, err := SnapshotRoot(ctx, conn)
	if err != nil {
		return nil, err
	}
	listing, err := introspectionapi.NewIntrospectionClient(conn).Plugins(ctx, &introspectionapi.PluginsRequest{})
	if err != nil {
		return nil, err
	}
	s := &Store{
		SnapshotRoot: snapshotRoot,
		HostDirs:     filepath.SplitList(defaultHostDirs),
		content:      contentproxy.NewContentStore(conn),
		snapshots:    snapshotsapi.NewSnapshotsClient(conn),
	}
	for _, p := range listing.GetPlugins() {
		root := p.GetExports()["root"]
		if dirs, exported := p.GetExports()["RegistryConfigPath"]; exported {
			s.HostDirs = filepath.SplitList(dirs)
		}
		if p.GetType() == plugins.ContentPlugin.String() {
			s.ContentRoot = root
		}
		// CRI names the directory after a snapshotter that exports none.
		if p.GetType() == plugins.SnapshotPlugin.String() && (root == snapshotRoot || filepath.Base(snapshotRoot) == p.GetType()+"."+p.GetID()) {
			s.snapshotter = p.GetID()
		}
	}
	if s.ContentRoot == "" || s.snapshotter == "" {
		return nil, fmt.Errorf("containerd lists no content store, or no snapshotter at %s", snapshotRoot)
	}
	return s, nil
}

// HasSnapshot reports whether a layer is unpacked on top of its parents.
func (s *Store) HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error) {
	_, err := s.snapshots.Stat(inCRI(ctx), &snapshotsapi.StatSnapshotRequest{Snapshotter: s.snapshotter, Key: chainID.String()})
	return found(errgrpc.ToNative(err))
}

// ReadBlob returns a blob that the content store has.
func (s *Store) ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	info, err := s.content.Info(inCRI(ctx), desc.Digest)
	if err != nil {
		return nil, err
	}
	// The caller has bounded the size that was claimed, not the real one.
	if info.Size != desc.Size {
		return nil, fmt.Errorf("%s has %d bytes and not %d", desc.Digest, info.Size, desc.Size)
	}
	return content.ReadBlob(inCRI(ctx), s.content, desc)
}

// Unwritten takes away what has landed: whole blobs and snapshots, and the
// part of each download that is in progress. A snapshot counts in full until
// it is committed.
func (s *Store) Unwritten(ctx context.Context, need ledger.Need) (ledger.Need, error) {
	downloads, err := s.content.ListStatuses(inCRI(ctx))
	if err != nil {
		return nil, err
	}
	unwritten := ledger.Need{}
	for key, item := range need {
		landed, err := s.has(ctx, key)
		if err != nil {
			return nil, err
		}
		if landed {
			continue
		}
		for _, download := range downloads {
			if !key.Snapshot && strings.HasSuffix(download.Ref, key.Digest) {
				item.Bytes = max(item.Bytes-download.Offset, 0)
			}
		}
		unwritten[key] = item
	}
	return unwritten, nil
}

func (s *Store) has(ctx context.Context, key ledger.Key) (bool, error) {
	if key.Snapshot {
		return s.HasSnapshot(ctx, digest.Digest(key.Digest))
	}
	_, err := s.content.Info(inCRI(ctx), digest.Digest(key.Digest))
	return found(err)
}

func found(err error) (bool, error) {
	if errdefs.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

func inCRI(ctx context.Context) context.Context { return namespaces.WithNamespace(ctx, criNamespace) }
