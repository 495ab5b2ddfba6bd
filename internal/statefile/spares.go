package statefile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// spareSize is the size of a spare file. A spare file can replace a file of at most this size.
const spareSize = 4096

// Spares is a directory of files that hold space for a time when the filesystem is full.
// It must be on the same mount as the files that it is used for.
type Spares string

// Fill creates spare files until there are count of them.
func (s Spares) Fill(count int) error {
	for i := range count {
		path := filepath.Join(string(s), "spare-"+strconv.Itoa(i))
		if _, err := os.Stat(path); err == nil {
			continue
		}
		if err := Write(path, make([]byte, spareSize)); err != nil {
			return err
		}
	}
	return nil
}

// Replace is like the function [Replace], but uses up a spare file if the filesystem is full.
func (s Spares) Replace(path string, data []byte, mode fs.FileMode) error {
	err := Replace(path, data, mode)
	if !errors.Is(err, unix.ENOSPC) {
		return err
	}
	spare, found := s.take()
	if !found {
		return err
	}
	if err := overwrite(spare, data, mode); err != nil {
		return errors.Join(err, os.Remove(spare))
	}
	return os.Rename(spare, path)
}

// take renames a spare file, so that no other process can use it, and returns its new path.
func (s Spares) take() (path string, found bool) {
	spares, _ := filepath.Glob(filepath.Join(string(s), "spare-*"))
	path = filepath.Join(string(s), "taken-"+rand.Text())
	for _, spare := range spares {
		if os.Rename(spare, path) == nil {
			return path, true
		}
	}
	return "", false
}

// overwrite changes a file's content without giving up the file's blocks.
func overwrite(path string, data []byte, mode fs.FileMode) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, writeErr := file.Write(data)
	return errors.Join(writeErr, file.Truncate(int64(len(data))), file.Chmod(mode), file.Close())
}
