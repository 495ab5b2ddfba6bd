package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// unitDir is where the systemd units go. It is writable even on hosts whose /usr is read-only.
const unitDir = "/etc/systemd/system"

// payload is a set of files for the host, by their paths on the host.
type payload map[string]hostFile

type hostFile struct {
	data []byte
	mode fs.FileMode
}

// readPayload reads the binaries and the systemd units from the image, for an install under prefix.
func readPayload(image fs.FS, prefix string) (payload, error) {
	binaries, err := readFiles(image, "bin")
	if err != nil {
		return nil, err
	}
	units, err := readFiles(image, "lib/systemd/system")
	if err != nil {
		return nil, err
	}

	binDir := filepath.Join(prefix, "bin")
	files := payload{}
	for name, data := range binaries {
		files[filepath.Join(binDir, name)] = hostFile{data: data, mode: 0o755}
	}
	for name, data := range units {
		// systemd searches only a few directories for a program without a path, so make the path absolute.
		data = bytes.ReplaceAll(data, []byte("ExecStart="), []byte("ExecStart="+binDir+"/"))
		files[filepath.Join(unitDir, name)] = hostFile{data: data, mode: 0o644}
	}
	return files, nil
}

// readFiles returns the content of each file in dir, by file name.
func readFiles(fsys fs.FS, dir string) (map[string][]byte, error) {
	entries, err := fs.ReadDir(fsys, dir)
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for _, entry := range entries {
		data, err := fs.ReadFile(fsys, path.Join(dir, entry.Name()))
		if err != nil {
			return nil, err
		}
		files[entry.Name()] = data
	}
	return files, nil
}

// write writes the files that are missing or different on the host. It returns the previous content of
// the files that it replaced, even with an error.
func (p payload) write() (payload, error) {
	previous := payload{}
	for path, file := range p {
		existing, readErr := os.ReadFile(path)
		if bytes.Equal(existing, file.data) {
			continue
		}
		if err := file.writeTo(path); err != nil {
			return previous, fmt.Errorf("write %s (hostPrefix must be writable): %w", path, err)
		}
		if readErr == nil {
			previous[path] = hostFile{data: existing, mode: file.mode}
		}
	}
	return previous, nil
}

// writeTo replaces the file at path atomically, because containerd may run the shim at any moment.
func (f hostFile) writeTo(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return statefile.Replace(path, f.data, f.mode)
}

// remove deletes the files from the host. It continues after an error.
func (p payload) remove() error {
	var errs []error
	for path := range p {
		errs = append(errs, os.RemoveAll(path))
	}
	return errors.Join(errs...)
}
