package imagestore

import (
	"context"
	"path/filepath"
)

// WritableLayer returns what a container has written to its root filesystem.
func (s *Store) WritableLayer(ctx context.Context, container string) (int64, error) {
	usage, err := s.snapshots.Usage(withCRINamespace(ctx), container)
	return usage.Size, ignoreNotFound(err)
}

// VolumesDir returns the place of the volumes that a container's image declares,
// such as docker:dind's /var/lib/docker. Kubelet counts them against no pod.
func (s *Store) VolumesDir(container string) string {
	return filepath.Join(filepath.Dir(s.ContentRoot), "io.containerd.grpc.v1.cri", "containers", container, "volumes")
}
