package shim

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// refusalInterval is the least time between two records of one refusal.
const refusalInterval = 5 * time.Minute

// isNewRefusal keeps kubelet's retries from pushing all else out of the journal.
// Each retry has a new shim, so the memory is an empty file.
func isNewRefusal(dir string, who workload.Container, refusal error) bool {
	earlier, _ := os.ReadDir(dir)
	for _, entry := range earlier {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > refusalInterval {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	_ = os.MkdirAll(dir, 0o700)
	name := fmt.Sprintf("%.16x", sha256.Sum256(fmt.Append(nil, who.Pod, who.Pod.UID, who.Name, refusal)))
	mark, err := os.OpenFile(filepath.Join(dir, name), os.O_CREATE|os.O_EXCL, 0o600)
	_ = mark.Close()
	return !errors.Is(err, fs.ErrExist)
}
