package config

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const maxFileSize = 64 << 10

// ReadFile returns the settings in a file, and the file's content.
func ReadFile(path string) (Config, []byte, error) {
	data, err := readBounded(path)
	if err != nil {
		return Config{}, nil, err
	}
	cfg, err := Parse(data)
	if err != nil {
		return Config{}, nil, fmt.Errorf("%s: %w", path, err)
	}
	return cfg, data, nil
}

func readBounded(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s: larger than the limit of %d KiB", path, maxFileSize>>10)
	}
	return data, err
}

// Source yields the settings in force. It reads the file at each use, so an
// edit needs no restart, and falls back on the last good copy, so a typo
// stops nothing.
type Source struct {
	Path, LastGoodPath string

	mu        sync.Mutex
	loggedErr string
	// cached is what text means, once that has been found good and copied.
	cached     *Config
	cachedData []byte
}

// NodeSource returns the source that the shim and the services share.
func NodeSource() *Source {
	return &Source{Path: paths.Config, LastGoodPath: paths.LastGoodConfig}
}

// Peek returns the settings in force and, if the file is not where they come
// from, what is wrong with it. It writes nothing.
func (s *Source) Peek() (Config, error) {
	cfg, _, err := s.read()
	return cfg, err
}

// Current returns the settings in force, and keeps a copy of a good file. It
// logs a fault once.
func (s *Source) Current(ctx context.Context) Config {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Parsing anew would be a third of what a notice costs a shim.
	if text, err := readBounded(s.Path); s.cached != nil && (err == nil || errors.Is(err, fs.ErrNotExist)) && bytes.Equal(text, s.cachedData) {
		return *s.cached
	}
	s.cached = nil
	cfg, data, err := s.read()
	message := "bad settings file: going on with the last good settings"
	if err == nil {
		err, message = s.saveLastGoodLocked(data), "cannot keep a copy of the settings"
	}
	if err == nil {
		s.loggedErr, s.cached, s.cachedData = "", &cfg, data
	} else if err.Error() != s.loggedErr {
		s.loggedErr = err.Error()
		log.G(ctx).WithError(err).Error(message)
	}
	return cfg
}

func (s *Source) read() (Config, []byte, error) {
	cfg, data, err := ReadFile(s.Path)
	if err == nil {
		return cfg, data, nil
	}
	if errors.Is(err, fs.ErrNotExist) {
		return Default(), nil, nil
	}
	if kept, copyErr := readBounded(s.LastGoodPath); copyErr == nil {
		if lastGood, copyErr := parseIgnoringUnknownKeys(kept); copyErr == nil {
			return lastGood, nil, err
		}
	}
	return Default(), nil, err
}

// saveLastGoodLocked treats an empty copy and a missing one alike: both mean defaults.
func (s *Source) saveLastGoodLocked(data []byte) error {
	if kept, _ := os.ReadFile(s.LastGoodPath); bytes.Equal(kept, data) {
		return nil
	}
	return statefile.Write(s.LastGoodPath, data)
}
