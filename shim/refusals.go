package shim

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// refusalInterval is the minimum time between two journal entries for the same refusal.
const refusalInterval = 5 * time.Minute

// recordRefusal writes to the journal why a container was not created. It skips repeats,
// so that kubelet's retries do not push all other entries out of the journal.
func (s *service) recordRefusal(identity workload.Container, refusal error) {
	if !isNewRefusal(paths.Refusals, identity, refusal) {
		return
	}
	s.record(journal.Entry{
		Kind:      journal.KindStartRefused,
		Cause:     journal.CauseStartRefused,
		Pod:       identity.Pod,
		Container: identity.Name,
		Message:   refusal.Error(),
	})
}

// isNewRefusal reports whether a refusal has not been recorded in the last refusalInterval, and
// marks it as recorded. Each retry can run in a new shim process, so the marker is an empty file
// in dir. If the marker cannot be created, the refusal counts as new.
func isNewRefusal(dir string, identity workload.Container, refusal error) bool {
	removeExpiredMarkers(dir)
	_ = os.MkdirAll(dir, 0o700)

	key := fmt.Append(nil, identity.Pod, identity.Pod.UID, identity.Name, refusal)
	name := fmt.Sprintf("%.16x", sha256.Sum256(key))
	marker, err := os.OpenFile(filepath.Join(dir, name), os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return !errors.Is(err, fs.ErrExist)
	}
	_ = marker.Close()
	return true
}

func removeExpiredMarkers(dir string) {
	markers, _ := os.ReadDir(dir)
	for _, marker := range markers {
		info, err := marker.Info()
		if err == nil && time.Since(info.ModTime()) > refusalInterval {
			_ = os.Remove(filepath.Join(dir, marker.Name()))
		}
	}
}
