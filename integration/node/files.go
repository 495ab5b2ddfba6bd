package node

import (
	"errors"
	"os"
	"path/filepath"
)

// WriteFile writes a file, and creates its parent directories if needed.
func WriteFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}

// removeAll calls [os.RemoveAll] for every path, even after a failure, and returns all the errors.
func removeAll(paths ...string) error {
	var errs []error
	for _, path := range paths {
		errs = append(errs, os.RemoveAll(path))
	}
	return errors.Join(errs...)
}
