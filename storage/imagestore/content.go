package imagestore

import (
	"bytes"
	"context"
	"fmt"
	"time"

	leasesapi "github.com/containerd/containerd/api/services/leases/v1"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	leasesproxy "github.com/containerd/containerd/v2/core/leases/proxy"
	"github.com/containerd/errdefs"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// documentLifetime is the minimum time for which a blob from [Store.WriteBlob] stays in the content store.
const documentLifetime = 2 * time.Hour

// ReadBlob returns a blob from the content store.
func (s *Store) ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	ctx = withCRINamespace(ctx)
	info, err := s.content.Info(ctx, desc.Digest)
	if err != nil {
		return nil, err
	}
	// The caller has checked only the size in the descriptor against its limit. The real blob could be much larger.
	if info.Size != desc.Size {
		return nil, fmt.Errorf("%s has %d bytes, but its descriptor says %d", desc.Digest, info.Size, desc.Size)
	}
	return content.ReadBlob(ctx, s.content, desc)
}

// WriteBlob writes an index, a manifest or a config to the content store, where containerd's own pull will find it.
func (s *Store) WriteBlob(ctx context.Context, desc ocispec.Descriptor, data []byte) error {
	ctx = withCRINamespace(ctx)

	// All blobs that are written in the same hour share one lease, which expires by itself. The lease is flat:
	// otherwise it would also keep the image's layers, after a pull has linked them to the manifest.
	leaseID := "gpuguard-" + time.Now().UTC().Format("2006-01-02T15")
	_, err := s.leases().Create(ctx,
		leases.WithID(leaseID),
		leases.WithExpiration(documentLifetime+time.Hour),
		leases.WithLabel("containerd.io/gc.flat", "true"),
	)
	if err != nil && !errdefs.IsAlreadyExists(err) {
		return err
	}

	ref := "gpuguard-" + desc.Digest.String() + "-document"
	return content.WriteBlob(leases.WithLease(ctx, leaseID), s.content, ref, bytes.NewReader(data), desc)
}

// CollectGarbage runs containerd's garbage collector, and returns when it has finished.
// It starts the collector by deleting a temporary lease synchronously.
func (s *Store) CollectGarbage(ctx context.Context) error {
	ctx = withCRINamespace(ctx)
	lease, err := s.leases().Create(ctx, leases.WithRandomID(), leases.WithExpiration(time.Minute))
	if err != nil {
		return err
	}
	return s.leases().Delete(ctx, lease, leases.SynchronousDelete)
}

func (s *Store) leases() leases.Manager {
	return leasesproxy.NewLeaseManager(leasesapi.NewLeasesClient(s.conn))
}
