package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

// replace puts new content in the place of the expected one, atomically. A link
// stays a link, and the file keeps its mode and its owner.
func replace(path string, expected, wanted content) error {
	if now, err := readContent(path); err != nil || now != expected {
		return errors.Join(fmt.Errorf("%s has changed meanwhile", path), err)
	}
	if !wanted.exists {
		return os.Remove(path)
	}
	if !expected.exists {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), statefile.Replace(path, []byte(wanted.text), 0o644))
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	if err != nil {
		return err
	}
	if err := statefile.Replace(target, []byte(wanted.text), info.Mode().Perm()); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	owner := info.Sys().(*syscall.Stat_t)
	return os.Chown(target, int(owner.Uid), int(owner.Gid))
}

// missingDirs lists those that a file needs.
func missingDirs(path string) (dirs []string) {
	for dir := filepath.Dir(path); !paths.Exists(dir); dir = filepath.Dir(dir) {
		dirs = append(dirs, dir)
	}
	return dirs
}

// removeEmptyDirs leaves the directories that others have put files in.
func removeEmptyDirs(dirs []string) {
	for _, dir := range slices.Backward(slices.Sorted(slices.Values(dirs))) {
		_ = syscall.Rmdir(dir)
	}
}

// Lock keeps two installers apart, until the result is closed.
func Lock(stateDir string) (*os.File, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("another gpuguard install or uninstall is running: %w", err), dir.Close())
	}
	return dir, nil
}

func removeIfExists(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
