// Package statefile writes small files atomically, so that other processes can read them at any time.
package statefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/atomicfile"
)

// Version is the version of the format of the JSON state files. Adding a field does not change it.
const Version = 1

type envelope[T any] struct {
	Version int `json:"version"`
	Data    T   `json:"data"`
}

// Write replaces a file atomically, and creates its directory if necessary.
// Only the owner, normally root, can access the file and any new directory.
func Write(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return Replace(path, data, 0o600)
}

// Replace replaces a file atomically. The file's directory must exist.
func Replace(path string, data []byte, mode fs.FileMode) error {
	file, err := atomicfile.New(path, mode)
	if err != nil {
		return err
	}
	if _, err := file.Write(data); err != nil {
		return errors.Join(err, file.Cancel())
	}
	return file.Close()
}

// Marshal returns a value as versioned JSON.
func Marshal[T any](value T) ([]byte, error) {
	return json.Marshal(envelope[T]{Version: Version, Data: value})
}

// Save writes a value as versioned JSON.
func Save[T any](path string, value T) error {
	data, err := Marshal(value)
	if err != nil {
		return err
	}
	return Write(path, data)
}

// Load reads a value that [Save] wrote. It fails if the file has a different format version.
func Load[T any](path string) (T, error) {
	var stored envelope[T]
	var zero T
	data, err := os.ReadFile(path)
	if err != nil {
		return zero, err
	}
	if err := json.Unmarshal(data, &stored); err != nil {
		return zero, fmt.Errorf("read %s: %w", path, err)
	}
	if stored.Version != Version {
		return zero, fmt.Errorf("read %s: format version %d is not %d", path, stored.Version, Version)
	}
	return stored.Data, nil
}
