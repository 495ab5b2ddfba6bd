// Package imagestore asks containerd where it keeps images and what it has of them.
package imagestore

import (
	"context"
	"fmt"
	"path/filepath"

	introspectionapi "github.com/containerd/containerd/api/services/introspection/v1"
	namespacesapi "github.com/containerd/containerd/api/services/namespaces/v1"
	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/content"
	contentproxy "github.com/containerd/containerd/v2/core/content/proxy"
	"github.com/containerd/containerd/v2/core/snapshots"
	snapshotsproxy "github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"

	"github.com/gpuguard/gpuguard/internal/containerd"
)

const (
	criNamespace = "k8s.io"
	// defaultHostDirs is containerd's default registry config_path.
	defaultHostDirs = "/etc/containerd/certs.d:/etc/docker/certs.d"
)

// Store is containerd's image store, as CRI uses it.
type Store struct {
	ContentRoot, SnapshotRoot string
	// HostDirs are the directories of the registries' hosts.toml files.
	HostDirs []string
	// HostDirsReported is unset if they are containerd's defaults, since it is too old to tell.
	HostDirsReported bool

	conn        *grpc.ClientConn
	snapshotter string
	content     content.Store
	snapshots   snapshots.Snapshotter
	anywhere    bool
}

// Open learns the store's layout, which a restart of containerd may change.
func Open(ctx context.Context, conn *grpc.ClientConn) (*Store, error) {
	snapshotRoot, err := containerd.SnapshotRoot(ctx, conn)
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
		conn:         conn,
	}
	for _, p := range listing.GetPlugins() {
		root := p.GetExports()["root"]
		if dirs, exported := p.GetExports()["RegistryConfigPath"]; exported {
			s.HostDirs, s.HostDirsReported = filepath.SplitList(dirs), true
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
	s.snapshots = snapshotsproxy.NewSnapshotter(snapshotsapi.NewSnapshotsClient(conn), s.snapshotter)
	return s, nil
}

// Snapshotter returns the name of the one that CRI unpacks into.
func (s *Store) Snapshotter() string { return s.snapshotter }

// Anywhere returns a view that finds snapshots in every namespace of containerd.
func (s *Store) Anywhere() *Store {
	view := *s
	view.anywhere = true
	return &view
}

// HasSnapshot reports whether a layer is unpacked on top of its parents.
func (s *Store) HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error) {
	spaces, err := s.namespaces(ctx, s.anywhere)
	if err != nil {
		return false, err
	}
	landed, err := s.committedUsage(ctx, spaces, chainID.String())
	return landed.Complete, err
}

func (s *Store) namespaces(ctx context.Context, all bool) ([]string, error) {
	if !all {
		return []string{criNamespace}, nil
	}
	listing, err := namespacesapi.NewNamespacesClient(s.conn).List(ctx, &namespacesapi.ListNamespacesRequest{})
	var names []string
	for _, namespace := range listing.GetNamespaces() {
		names = append(names, namespace.GetName())
	}
	return names, err
}

func withCRINamespace(ctx context.Context) context.Context {
	return namespaces.WithNamespace(ctx, criNamespace)
}
