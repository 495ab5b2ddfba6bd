package imagestore

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

// An unpacking is an active snapshot into which containerd is extracting a layer. When the extraction
// has finished, containerd commits the snapshot under the layer's chain ID.

// Unpacking measures the unpackings of the keys in since. It can be slow, because containerd walks their files.
// It ignores an unpacking that was created before the time of its key, because an earlier pull left that behind.
func (s *Store) Unpacking(ctx context.Context, since map[ledger.Key]time.Time) (UsageByKey, error) {
	usages := UsageByKey{}
	err := s.forEachUnpacking(ctx, since, func(ctx context.Context, key ledger.Key, info snapshots.Info) error {
		usage, err := s.snapshots.Usage(ctx, info.Name)
		if err == nil && usage.Size >= usages[key].Bytes {
			usages[key] = Usage{Bytes: usage.Size, Inodes: usage.Inodes}
		}
		// The error from Usage is ignored, because containerd can commit the snapshot while it is being measured.
		return ctx.Err()
	})
	return usages, err
}

// Unclaimed returns the bytes of the CRI plugin's downloads and unpackings that are not in known. It counts only the
// downloads that were updated, and the unpackings that were created, at or after since.
// If one of the two cannot be listed, it returns the total of the other together with the error.
func (s *Store) Unclaimed(ctx context.Context, known ledger.Need, since time.Time) (downloaded, unpacked int64, err error) {
	ctx = withCRINamespace(ctx)

	statuses, downloadsErr := s.content.ListStatuses(ctx)
	for _, status := range statuses {
		_, claimed := known[ledger.Key{Digest: ingestDigest(status)}]
		if !claimed && !status.UpdatedAt.Before(since) {
			downloaded += status.Offset
		}
	}

	active, snapshotsErr := s.activeSnapshots(ctx)
	for _, info := range active {
		chainID, unpacking := unpackingChainID(info)
		_, claimed := known[ledger.Key{Snapshot: true, Digest: chainID}]
		if !unpacking || claimed || info.Created.Before(since) {
			continue
		}
		// An empty unpacking counts as one byte, because it still shows that a pull is adding a layer.
		usage, _ := s.snapshots.Usage(ctx, info.Name)
		unpacked += max(usage.Size, 1)
	}
	return downloaded, unpacked, errors.Join(ignoreNotFound(downloadsErr), snapshotsErr)
}

// RemoveUnpacking removes the unpackings of the keys in since that were created between the time of their key and
// until. After a crash, containerd keeps such snapshots for a day, although it never resumes them.
func (s *Store) RemoveUnpacking(ctx context.Context, since map[ledger.Key]time.Time, until time.Time) error {
	return s.forEachUnpacking(ctx, since, func(ctx context.Context, _ ledger.Key, info snapshots.Info) error {
		if info.Created.After(until) {
			return nil
		}
		removeErr := s.snapshots.Remove(ctx, info.Name)
		if errdefs.IsNotFound(removeErr) {
			return nil
		}
		collectErr := s.CollectGarbage(ctx)
		return errors.Join(removeErr, collectErr)
	})
}

// unpackingVisitor is called for one unpacking. The context has the containerd namespace of the unpacking.
type unpackingVisitor func(ctx context.Context, key ledger.Key, info snapshots.Info) error

// forEachUnpacking calls visit for each unpacking of a key in since, unless it was created before the time of that key.
// It continues after a namespace or a visit fails, and returns all errors.
func (s *Store) forEachUnpacking(ctx context.Context, since map[ledger.Key]time.Time, visit unpackingVisitor) error {
	if len(since) == 0 {
		return nil
	}
	allNamespaces := false
	for key := range since {
		allNamespaces = allNamespaces || key.AnyNamespace
	}
	namespaceNames, err := s.namespacesToSearch(ctx, allNamespaces)
	if err != nil {
		return err
	}

	var errs []error
	for _, namespace := range namespaceNames {
		ctx := namespaces.WithNamespace(ctx, namespace)
		active, err := s.activeSnapshots(ctx)
		errs = append(errs, err)
		for _, info := range active {
			for _, key := range unpackingKeys(namespace, info) {
				if start, wanted := since[key]; wanted && !info.Created.Before(start) {
					errs = append(errs, visit(ctx, key, info))
				}
			}
		}
	}
	return errors.Join(errs...)
}

// unpackingKeys returns the keys that can refer to an active snapshot in a namespace, or nil if the
// snapshot is not an unpacking.
func unpackingKeys(namespace string, info snapshots.Info) []ledger.Key {
	chainID, unpacking := unpackingChainID(info)
	if !unpacking {
		return nil
	}
	var keys []ledger.Key
	if namespace == criNamespace {
		keys = append(keys, ledger.Key{Snapshot: true, Digest: chainID})
	}
	return append(keys, ledger.Key{Snapshot: true, Digest: chainID, AnyNamespace: true})
}

// unpackingChainID returns the chain ID under which a snapshot will be committed, and false if the snapshot
// is not an unpacking. containerd names an unpacking "extract-UNIQUE CHAINID".
func unpackingChainID(info snapshots.Info) (chainID string, ok bool) {
	prefix, chainID, found := strings.Cut(info.Name, " ")
	return chainID, found && strings.HasPrefix(prefix, snapshots.UnpackKeyPrefix)
}

// activeSnapshots lists the active snapshots in the namespace of ctx.
func (s *Store) activeSnapshots(ctx context.Context) ([]snapshots.Info, error) {
	var active []snapshots.Info
	visit := func(_ context.Context, info snapshots.Info) error {
		active = append(active, info)
		return nil
	}
	err := s.snapshots.Walk(ctx, visit, "kind==active")
	return active, ignoreNotFound(err)
}
