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

// keptFor is how long a fetched document stays, at least, for a pull to use.
const documentLifetime = 2 * time.Hour

// ReadBlob returns a blob that the content store has.
func (s *Store) ReadBlob(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	info, err := s.content.Info(withCRINamespace(ctx), desc.Digest)
	if err != nil {
		return nil, err
	}
	// The caller has bounded the size that was claimed, not the real one.
	if info.Size != desc.Size {
		return nil, fmt.Errorf("%s has %d bytes and not %d", desc.Digest, info.Size, desc.Size)
	}
	return content.ReadBlob(withCRINamespace(ctx), s.content, desc)
}

// WriteBlob stores a manifest or a config, where containerd's own pull will find it.
func (s *Store) WriteBlob(ctx context.Context, desc ocispec.Descriptor, data []byte) error {
	// One lease for each hour, which expires by itself. It is flat, or it would
	// hold the layers too once a pull has linked them to the manifest.
	id := "gpuguard-" + time.Now().UTC().Format("2006-01-02T15")
	_, err := s.leases().Create(withCRINamespace(ctx), leases.WithID(id), leases.WithExpiration(documentLifetime+time.Hour), leases.WithLabel("containerd.io/gc.flat", "true"))
	if err != nil && !errdefs.IsAlreadyExists(err) {
		return err
	}
	return content.WriteBlob(leases.WithLease(withCRINamespace(ctx), id), s.content, "gpuguard-"+desc.Digest.String()+"-document", bytes.NewReader(data), desc)
}

// Collect returns when containerd has freed what nothing refers to.
func (s *Store) Collect(ctx context.Context) error {
	lease, err := s.leases().Create(withCRINamespace(ctx), leases.WithRandomID(), leases.WithExpiration(time.Minute))
	if err != nil {
		return err
	}
	return s.leases().Delete(withCRINamespace(ctx), lease, leases.SynchronousDelete)
}

func (s *Store) leases() leases.Manager {
	return leasesproxy.NewLeaseManager(leasesapi.NewLeasesClient(s.conn))
}
