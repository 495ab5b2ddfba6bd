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

// replaceFile creates, overwrites or deletes a file so that it has the wanted content. It fails if the
// file does not have the expected content, so that another program's edit is not lost.
func replaceFile(path string, expected, wanted content) error {
	current, err := readContent(path)
	if err != nil || current != expected {
		return errors.Join(fmt.Errorf("%s has changed since the installer read it", path), err)
	}

	switch {
	case !wanted.exists:
		return os.Remove(path)
	case !expected.exists:
		return createFile(path, wanted.text)
	default:
		return overwriteFile(path, wanted.text)
	}
}

// createFile atomically creates a world-readable file, after creating any missing parent directories.
func createFile(path, text string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return statefile.Replace(path, []byte(text), 0o644)
}

// overwriteFile atomically replaces the text of a file, and keeps the file's mode and owner.
// If path is a symlink, the link stays and its target is replaced.
func overwriteFile(path, text string) error {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	if err != nil {
		return err
	}
	if err := statefile.Replace(target, []byte(text), info.Mode().Perm()); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	stat := info.Sys().(*syscall.Stat_t)
	return os.Chown(target, int(stat.Uid), int(stat.Gid))
}

// missingParentDirs returns the ancestors of path that do not exist.
func missingParentDirs(path string) []string {
	var dirs []string
	for dir := filepath.Dir(path); !paths.Exists(dir); dir = filepath.Dir(dir) {
		dirs = append(dirs, dir)
	}
	return dirs
}

// removeEmptyDirs removes directories, children before their parents. A directory that still has
// files, such as those of another program, stays.
func removeEmptyDirs(dirs []string) {
	sorted := slices.Sorted(slices.Values(dirs))
	for _, dir := range slices.Backward(sorted) {
		_ = syscall.Rmdir(dir)
	}
}

func removeIfExists(path string) error {
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Lock takes an exclusive flock on the state directory, so that only one install or uninstall runs at
// a time. It fails at once if another process has the lock. Closing the returned file releases the lock.
//
// The lock guards the install record and the config files that the installer edits. The caller holds it
// from before [FindNodeLayout] until after [Plan.Apply], and so across daemon restarts, which can take
// minutes. This package takes no other lock.
func Lock(stateDir string) (*os.File, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		closeErr := dir.Close()
		return nil, errors.Join(fmt.Errorf("another gpuguard install or uninstall is running: %w", err), closeErr)
	}
	return dir, nil
}
