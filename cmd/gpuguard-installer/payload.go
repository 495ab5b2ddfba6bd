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

// unitDir is writable on hosts whose /usr is not.
const unitDir = "/etc/systemd/system"

// payload is the files that the host gets, by their paths there.
type payload map[string]hostFile

type hostFile struct {
	data []byte
	mode fs.FileMode
}

func readPayload(image fs.FS, prefix string) (payload, error) {
	bin, files := filepath.Join(prefix, "bin"), payload{}
	for source, isUnit := range map[string]bool{"bin": false, "lib/systemd/system": true} {
		entries, err := fs.ReadDir(image, source)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			data, err := fs.ReadFile(image, path.Join(source, entry.Name()))
			if err != nil {
				return nil, err
			}
			if isUnit {
				// systemd looks for a bare name in only a few places.
				files[filepath.Join(unitDir, entry.Name())] = hostFile{bytes.ReplaceAll(data, []byte("ExecStart="), []byte("ExecStart="+bin+"/")), 0o644}
			} else {
				files[filepath.Join(bin, entry.Name())] = hostFile{data, 0o755}
			}
		}
	}
	return files, nil
}

// write replaces each file in one step, since containerd may run the shim at any moment.
// It returns those that were there, and differed.
func (p payload) write() (payload, error) {
	replaced := payload{}
	for path, file := range p {
		present, readErr := os.ReadFile(path)
		if bytes.Equal(present, file.data) {
			continue
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), statefile.Replace(path, file.data, file.mode)); err != nil {
			return replaced, fmt.Errorf("write %s (hostPrefix must be writable): %w", path, err)
		}
		if readErr == nil {
			replaced[path] = hostFile{present, file.mode}
		}
	}
	return replaced, nil
}

func (p payload) remove() (err error) {
	for path := range p {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}
