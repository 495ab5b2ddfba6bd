// Package imagestore is a client for containerd's image storage. It finds the directories of the content store
// and the snapshotter, measures blobs and snapshots, and lists and removes images.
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
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"

	"github.com/gpuguard/gpuguard/internal/containerd"
)

const (
	criNamespace = "k8s.io"
	// defaultHostDirs is containerd's default registry config_path.
	defaultHostDirs = "/etc/containerd/certs.d:/etc/docker/certs.d"
)

// Store is the content store and the snapshotter that containerd's CRI plugin uses.
type Store struct {
	// ContentRoot is the directory of the content store.
	ContentRoot string
	// SnapshotRoot is the directory of the snapshotter.
	SnapshotRoot string
	// HostDirs are the directories that hold the hosts.toml files of registries.
	HostDirs []string
	// HostDirsReported is set if containerd reported HostDirs. Older versions do not, and HostDirs is
	// then containerd's default.
	HostDirsReported bool

	conn        *grpc.ClientConn
	snapshotter string
	content     content.Store
	snapshots   snapshots.Snapshotter
	// allNamespaces makes HasSnapshot search every containerd namespace.
	allNamespaces bool
}

// Open queries containerd for the layout of its image storage. The layout can change when containerd restarts.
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
	for _, plugin := range listing.GetPlugins() {
		exports := plugin.GetExports()
		if dirs, ok := exports["RegistryConfigPath"]; ok {
			s.HostDirs = filepath.SplitList(dirs)
			s.HostDirsReported = true
		}
		if plugin.GetType() == plugins.ContentPlugin.String() {
			s.ContentRoot = exports["root"]
		}
		if isSnapshotterAt(plugin, snapshotRoot) {
			s.snapshotter = plugin.GetID()
		}
	}
	if s.ContentRoot == "" || s.snapshotter == "" {
		return nil, fmt.Errorf("containerd lists no content store, or no snapshotter at %s", snapshotRoot)
	}

	s.snapshots = snapshotsproxy.NewSnapshotter(snapshotsapi.NewSnapshotsClient(conn), s.snapshotter)
	return s, nil
}

// isSnapshotterAt reports whether a plugin is the snapshotter whose directory is root.
func isSnapshotterAt(plugin *introspectionapi.Plugin, root string) bool {
	if plugin.GetType() != plugins.SnapshotPlugin.String() {
		return false
	}
	// If a snapshotter exports no root, the CRI plugin reports a directory that is named after the snapshotter.
	defaultDirName := plugin.GetType() + "." + plugin.GetID()
	return plugin.GetExports()["root"] == root || filepath.Base(root) == defaultDirName
}

// Snapshotter returns the name of the snapshotter into which the CRI plugin unpacks images.
func (s *Store) Snapshotter() string {
	return s.snapshotter
}

// AllNamespaces returns a copy of the store whose [Store.HasSnapshot] searches every containerd namespace.
func (s *Store) AllNamespaces() *Store {
	view := *s
	view.allNamespaces = true
	return &view
}

// HasSnapshot reports whether the snapshot with the given chain ID exists, which means that the layer is unpacked.
func (s *Store) HasSnapshot(ctx context.Context, chainID digest.Digest) (bool, error) {
	namespaceNames, err := s.namespacesToSearch(ctx, s.allNamespaces)
	if err != nil {
		return false, err
	}
	usage, err := s.committedUsage(ctx, namespaceNames, chainID.String())
	return usage.Complete, err
}

// namespacesToSearch returns every containerd namespace if all is set, and otherwise only the
// namespace of the CRI plugin.
func (s *Store) namespacesToSearch(ctx context.Context, all bool) ([]string, error) {
	if !all {
		return []string{criNamespace}, nil
	}
	return s.listNamespaces(ctx)
}

func (s *Store) listNamespaces(ctx context.Context) ([]string, error) {
	listing, err := namespacesapi.NewNamespacesClient(s.conn).List(ctx, &namespacesapi.ListNamespacesRequest{})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, namespace := range listing.GetNamespaces() {
		names = append(names, namespace.GetName())
	}
	return names, nil
}

func withCRINamespace(ctx context.Context) context.Context {
	return namespaces.WithNamespace(ctx, criNamespace)
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}
