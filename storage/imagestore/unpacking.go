package imagestore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Unpacking measures the snapshots that are being filled, which takes a walk of
// their files. One that is older than its key's time was left by an earlier pull.
func (s *Store) Unpacking(ctx context.Context, since map[ledger.Key]time.Time) (UsageByKey, error) {
	usages := UsageByKey{}
	err := s.forEachUnpacking(ctx, since, func(ctx context.Context, key ledger.Key, info snapshots.Info) error {
		usage, err := s.snapshots.Usage(ctx, info.Name)
		if err == nil && usage.Size >= usages[key].Bytes {
			usages[key] = Usage{Bytes: usage.Size, Inodes: usage.Inodes}
		}
		// A snapshot may be committed under the walk.
		return ctx.Err()
	})
	return usages, err
}

// Unclaimed returns the bytes of the downloads and unpackings that CRI has
// begun since some time, and that belong to no known need.
func (s *Store) Unclaimed(ctx context.Context, known ledger.Need, since time.Time) (downloaded, unpacked int64, err error) {
	statuses, err := s.content.ListStatuses(withCRINamespace(ctx))
	for _, status := range statuses {
		if _, claimed := known[ledger.Key{Digest: ingestDigest(status)}]; !claimed && !status.UpdatedAt.Before(since) {
			downloaded += status.Offset
		}
	}
	active, listErr := s.activeSnapshots(withCRINamespace(ctx))
	for _, info := range active {
		chainID, extracting := unpackingChainID(info)
		if _, claimed := known[ledger.Key{Snapshot: true, Digest: chainID}]; extracting && !claimed && !info.Created.Before(since) {
			// An empty one shows that a layer is missing, too.
			usage, _ := s.snapshots.Usage(withCRINamespace(ctx), info.Name)
			unpacked += max(usage.Size, 1)
		}
	}
	return downloaded, unpacked, errors.Join(ignoreNotFound(err), listErr)
}

func (s *Store) activeSnapshots(ctx context.Context) (active []snapshots.Info, err error) {
	err = s.snapshots.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		active = append(active, info)
		return nil
	}, "kind==active")
	return active, ignoreNotFound(err)
}

// RemoveUnpacking removes the unfinished snapshots that were begun between each
// key's time and until. After a crash containerd keeps them for a day, and never resumes them.
func (s *Store) RemoveUnpacking(ctx context.Context, since map[ledger.Key]time.Time, until time.Time) error {
	return s.forEachUnpacking(ctx, since, func(ctx context.Context, _ ledger.Key, info snapshots.Info) error {
		if info.Created.After(until) {
			return nil
		}
		if err := s.snapshots.Remove(ctx, info.Name); !errdefs.IsNotFound(err) {
			return errors.Join(err, s.Collect(ctx))
		}
		return nil
	})
}

func (s *Store) forEachUnpacking(ctx context.Context, since map[ledger.Key]time.Time, visit func(context.Context, ledger.Key, snapshots.Info) error) error {
	if len(since) == 0 {
		return nil
	}
	spaces, err := s.namespaces(ctx, slices.ContainsFunc(slices.Collect(maps.Keys(since)), func(key ledger.Key) bool { return key.Anywhere }))
	for _, space := range spaces {
		ctx := namespaces.WithNamespace(ctx, space)
		active, listErr := s.activeSnapshots(ctx)
		err = errors.Join(err, listErr)
		for _, info := range active {
			chainID, extracting := unpackingChainID(info)
			for _, key := range []ledger.Key{{Snapshot: true, Digest: chainID}, {Snapshot: true, Digest: chainID, Anywhere: true}} {
				if start, wanted := since[key]; extracting && wanted && !info.Created.Before(start) && (key.Anywhere || space == criNamespace) {
					err = errors.Join(err, visit(ctx, key, info))
				}
			}
		}
	}
	return err
}

// extractionOf returns the chain ID that a snapshot is to be committed as.
func unpackingChainID(info snapshots.Info) (chainID string, found bool) {
	prefix, chainID, found := strings.Cut(info.Name, " ")
	return chainID, found && strings.HasPrefix(prefix, snapshots.UnpackKeyPrefix)
}

func ignoreNotFound(err error) error {
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}
