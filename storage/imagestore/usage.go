package imagestore

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Usage is how much of a blob or a snapshot is on disk.
type Usage struct {
	Bytes, Inodes int64
	Complete      bool
}

// UsageByKey is the state of some blobs and snapshots.
type UsageByKey map[ledger.Key]Usage

// Unwritten returns what is left of a need.
func (l UsageByKey) Unwritten(need ledger.Need) ledger.Need {
	left := ledger.Need{}
	for key, item := range need {
		if landed := l[key]; !landed.Complete {
			left[key] = ledger.Item{Device: item.Device, Bytes: max(item.Bytes-landed.Bytes, 0), Inodes: max(item.Inodes-landed.Inodes, 0)}
		}
	}
	return left
}

// Written returns what has landed of a need, which can be more than the need.
func (l UsageByKey) Written(need ledger.Need) ledger.Need {
	written := ledger.Need{}
	for key, item := range need {
		written[key] = ledger.Item{Device: item.Device, Bytes: l[key].Bytes, Inodes: l[key].Inodes}
	}
	return written
}

// Stored finds the blobs, whole or in part, and the finished snapshots among some keys.
func (s *Store) Stored(ctx context.Context, keys []ledger.Key) (UsageByKey, error) {
	spaces, err := s.namespaces(ctx, true)
	if err != nil {
		return nil, err
	}
	// Downloads first: one that ends in between is then found whole.
	downloads := map[string]int64{}
	for _, space := range spaces {
		statuses, err := s.content.ListStatuses(namespaces.WithNamespace(ctx, space))
		if ignoreNotFound(err) != nil {
			return nil, err
		}
		for _, status := range statuses {
			downloads[ingestDigest(status)] = max(downloads[ingestDigest(status)], status.Offset)
		}
	}
	usages := UsageByKey{}
	for _, key := range keys {
		switch {
		case !key.Snapshot:
			if usages[key] = s.blob(digest.Digest(key.Digest)); !usages[key].Complete {
				usages[key] = Usage{Bytes: downloads[key.Digest]}
			}
		case key.Anywhere:
			usages[key], err = s.committedUsage(ctx, spaces, key.Digest)
		default:
			usages[key], err = s.committedUsage(ctx, []string{criNamespace}, key.Digest)
		}
		if err != nil {
			return nil, err
		}
	}
	return usages, nil
}

// blob looks at the file, which containerd's namespaces share.
func (s *Store) blob(blob digest.Digest) Usage {
	if blob.Validate() != nil {
		return Usage{}
	}
	info, err := os.Stat(filepath.Join(s.ContentRoot, "blobs", blob.Algorithm().String(), blob.Encoded()))
	if err != nil {
		return Usage{}
	}
	return Usage{Bytes: info.Size(), Inodes: 1, Complete: true}
}

func (s *Store) committedUsage(ctx context.Context, spaces []string, chainID string) (Usage, error) {
	for _, space := range spaces {
		usage, err := s.snapshots.Usage(namespaces.WithNamespace(ctx, space), chainID)
		if !errdefs.IsNotFound(err) {
			return Usage{Bytes: usage.Size, Inodes: usage.Inodes, Complete: err == nil}, err
		}
	}
	return Usage{}, nil
}

func ingestDigest(status content.Status) string {
	return status.Ref[strings.LastIndexAny(status.Ref, "-@")+1:]
}
