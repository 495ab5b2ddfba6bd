package gate

import (
	"context"
	"path/filepath"

	"github.com/containerd/log"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/storage/estimate"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
)

// storageLayout describes where containerd stores a pull, and the config that applies to the pull.
// Blobs and snapshots may lie on different filesystems.
type storageLayout struct {
	store       *imagestore.Store
	daemon      containerd.Daemon
	config      config.Config
	nodeConfig  eviction.NodeConfig
	filesystems eviction.Filesystems
	// blobs is the filesystem of the content store. The snapshots are on filesystems.ImageFS.
	blobs eviction.FilesystemID
}

func (a *Admission) readLayout(ctx context.Context, cfg config.Config) (*storageLayout, error) {
	store, err := imagestore.Open(ctx, a.Containerd)
	if err != nil {
		return nil, err
	}
	blobs, err := eviction.MeasureFilesystem(store.ContentRoot)
	if err != nil {
		return nil, err
	}
	snapshots, err := eviction.MeasureFilesystem(store.SnapshotRoot)
	if err != nil {
		// A proxy snapshotter need not keep its files where CRI guesses.
		store.SnapshotRoot, snapshots = store.ContentRoot, blobs
	}
	nodeConfig := a.NodeConfig(ctx, cfg)
	// With no kubelet here, there is no nodefs to watch.
	kubelet, _ := eviction.MeasureFilesystem(nodeConfig.KubeletRoot)
	s := &storageLayout{store: store, config: cfg, nodeConfig: nodeConfig, filesystems: eviction.Filesystems{NodeFS: kubelet.Device, ImageFS: snapshots.Device}, blobs: blobs.Device}
	if s.daemon, err = containerd.FindDaemon(ctx, cfg.Containerd.Address); err != nil {
		log.G(ctx).WithError(err).Debug("cannot read containerd's own config")
	}
	a.lastLayout.Store(s)
	return s, nil
}

// readLayoutOrLast falls back on the last layout that was read. The watchdog can still use it, because it needs only the paths.
func (a *Admission) readLayoutOrLast(ctx context.Context, cfg config.Config) (*storageLayout, error) {
	s, err := a.readLayout(ctx, cfg)
	if last := a.lastLayout.Load(); err != nil && last != nil {
		stale := *last
		stale.config = cfg
		return &stale, nil
	}
	return s, err
}

// Budgets measures the filesystem of the snapshots, and that of the blobs if it is another.
func (s *storageLayout) Budgets() ([]ledger.Budget, error) {
	roots := []string{s.store.SnapshotRoot}
	if s.blobs != s.filesystems.ImageFS {
		roots = append(roots, s.store.ContentRoot)
	}
	var budgets []ledger.Budget
	for _, root := range roots {
		usage, err := eviction.MeasureFilesystem(root)
		if err != nil {
			return nil, err
		}
		reserve := s.config.Reserve
		budgets = append(budgets, ledger.Budget{
			Usage:      usage,
			Thresholds: eviction.ThresholdsFor(usage, s.filesystems, s.nodeConfig, reserve.Floor).WithInodes(usage, reserve.FloorInodes),
			Margin:     reserve.Margin.Of(usage.Capacity),
		})
	}
	return budgets, nil
}

func (s *storageLayout) deviceOf(key ledger.Key) eviction.FilesystemID {
	if key.Snapshot {
		return s.filesystems.ImageFS
	}
	return s.blobs
}

func (s *storageLayout) source(image string, auth *cri.AuthConfig) estimate.Source {
	source := estimate.Source{Image: image, Auth: auth, HostDirs: s.store.HostDirs, Snapshotter: s.store.Snapshotter()}
	source.Proxy = s.daemon.Proxy()
	if dirs := s.config.Containerd.RegistryConfigPath; dirs != "" {
		source.HostDirs = filepath.SplitList(dirs)
	} else if !s.store.HostDirsReported {
		// The defaults are no fallback behind these.
		if configured := s.daemon.HostDirs(); len(configured) > 0 {
			source.HostDirs = configured
		}
	}
	return source
}

func keysOf(layer estimate.Layer, anywhere bool) (blob, snapshot ledger.Key) {
	return ledger.Key{Digest: layer.Blob.String()}, ledger.Key{Snapshot: true, Digest: layer.ChainID.String(), AnyNamespace: anywhere}
}

// need is what the missing layers are likely to write.
func (s *storageLayout) need(layers []estimate.Layer, anywhere bool) ledger.Need {
	need := ledger.Need{}
	for _, layer := range layers {
		if !layer.Present {
			blob, snapshot := keysOf(layer, anywhere)
			need[blob] = ledger.Item{Device: s.deviceOf(blob), Bytes: layer.Download, Inodes: 1}
			need[snapshot] = ledger.Item{Device: s.deviceOf(snapshot), Bytes: layer.Snapshot.Bytes, Inodes: layer.Snapshot.Inodes}
		}
	}
	return need
}

// leastNeed is what they write at the least. A lazy layer may write nothing.
func (s *storageLayout) leastNeed(layers []estimate.Layer) ledger.Need {
	var least []estimate.Layer
	for _, layer := range layers {
		if layer.Snapshot = layer.Least; !layer.Lazy {
			least = append(least, layer)
		}
	}
	return s.need(least, false)
}
