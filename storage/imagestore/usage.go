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

// Usage is the disk space that a blob or a snapshot takes so far.
type Usage struct {
	Bytes  int64
	Inodes int64
	// Complete is set if the blob is completely downloaded, or the snapshot is committed.
	Complete bool
}

// UsageByKey has the usage of several blobs and snapshots.
type UsageByKey map[ledger.Key]Usage

// Unwritten returns the part of a need that is not yet on disk. It leaves out the items that are complete.
func (u UsageByKey) Unwritten(need ledger.Need) ledger.Need {
	unwritten := ledger.Need{}
	for key, item := range need {
		usage := u[key]
		if usage.Complete {
			continue
		}
		unwritten[key] = ledger.Item{
			Device: item.Device,
			Bytes:  max(item.Bytes-usage.Bytes, 0),
			Inodes: max(item.Inodes-usage.Inodes, 0),
		}
	}
	return unwritten
}

// Written returns how much of each item of a need is on disk. That can be more than the size in the
// need, which is an estimate.
func (u UsageByKey) Written(need ledger.Need) ledger.Need {
	written := ledger.Need{}
	for key, item := range need {
		written[key] = ledger.Item{Device: item.Device, Bytes: u[key].Bytes, Inodes: u[key].Inodes}
	}
	return written
}

// Stored returns the usage of the given blobs and snapshots. It includes partly downloaded blobs, but
// only committed snapshots: [Store.Unpacking] measures the snapshots that are still being unpacked.
func (s *Store) Stored(ctx context.Context, keys []ledger.Key) (UsageByKey, error) {
	allNamespaces, err := s.listNamespaces(ctx)
	if err != nil {
		return nil, err
	}
	// List the downloads before checking for complete blobs, so that a download that finishes in between is not missed.
	downloaded, err := s.downloadedBytes(ctx, allNamespaces)
	if err != nil {
		return nil, err
	}

	usages := UsageByKey{}
	for _, key := range keys {
		var usage Usage
		switch {
		case !key.Snapshot:
			usage = s.completeBlobUsage(digest.Digest(key.Digest))
			if !usage.Complete {
				usage = Usage{Bytes: downloaded[key.Digest]}
			}
		case key.AnyNamespace:
			usage, err = s.committedUsage(ctx, allNamespaces, key.Digest)
		default:
			usage, err = s.committedUsage(ctx, []string{criNamespace}, key.Digest)
		}
		if err != nil {
			return nil, err
		}
		usages[key] = usage
	}
	return usages, nil
}

// downloadedBytes returns the progress of the unfinished downloads in the given namespaces, by blob digest.
// If a blob has several downloads, it returns the largest.
func (s *Store) downloadedBytes(ctx context.Context, namespaceNames []string) (map[string]int64, error) {
	downloaded := map[string]int64{}
	for _, namespace := range namespaceNames {
		statuses, err := s.content.ListStatuses(namespaces.WithNamespace(ctx, namespace))
		if err != nil && !errdefs.IsNotFound(err) {
			return nil, err
		}
		for _, status := range statuses {
			blob := ingestDigest(status)
			downloaded[blob] = max(downloaded[blob], status.Offset)
		}
	}
	return downloaded, nil
}

// completeBlobUsage returns the usage of a completely downloaded blob, or the zero Usage if there is no such blob.
// It checks the blob's file directly, because all containerd namespaces share that file.
func (s *Store) completeBlobUsage(blob digest.Digest) Usage {
	if err := blob.Validate(); err != nil {
		return Usage{}
	}
	info, err := os.Stat(filepath.Join(s.ContentRoot, "blobs", blob.Algorithm().String(), blob.Encoded()))
	if err != nil {
		return Usage{}
	}
	return Usage{Bytes: info.Size(), Inodes: 1, Complete: true}
}

// committedUsage returns the usage of a committed snapshot in the first namespace that has it, or the
// zero Usage if no namespace has it.
func (s *Store) committedUsage(ctx context.Context, namespaceNames []string, chainID string) (Usage, error) {
	for _, namespace := range namespaceNames {
		usage, err := s.snapshots.Usage(namespaces.WithNamespace(ctx, namespace), chainID)
		if errdefs.IsNotFound(err) {
			continue
		}
		if err != nil {
			return Usage{}, err
		}
		return Usage{Bytes: usage.Size, Inodes: usage.Inodes, Complete: true}, nil
	}
	return Usage{}, nil
}

// ingestDigest returns the digest of the blob that a download is writing. The digest is the end of
// the download's reference, after the last "-" or "@", as in "layer-sha256:HEX".
func ingestDigest(status content.Status) string {
	return status.Ref[strings.LastIndexAny(status.Ref, "-@")+1:]
}
