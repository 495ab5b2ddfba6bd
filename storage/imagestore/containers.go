package imagestore

import (
	"context"
	"path/filepath"
)

// WritableLayer returns the number of bytes that a container has written to its root filesystem.
// It returns 0 if the container's snapshot does not exist.
func (s *Store) WritableLayer(ctx context.Context, containerID string) (int64, error) {
	usage, err := s.snapshots.Usage(withCRINamespace(ctx), containerID)
	return usage.Size, ignoreNotFound(err)
}

// VolumesDir returns the directory of the volumes that a container's image declares, such as /var/lib/docker
// in docker:dind. Kubelet does not count these volumes against the ephemeral storage of any pod.
func (s *Store) VolumesDir(containerID string) string {
	containerdRoot := filepath.Dir(s.ContentRoot)
	return filepath.Join(containerdRoot, "io.containerd.grpc.v1.cri", "containers", containerID, "volumes")
}
