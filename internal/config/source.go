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

// ReadFile reads and parses a config file. It returns the config and the file's content.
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

// readBounded reads a file, and fails if the file is larger than maxFileSize.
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

// Source provides the effective config. It reads the config file on every call, so an edit needs no
// restart. If the file is invalid, Source uses a copy of the last valid file, so a typo causes no outage.
type Source struct {
	// Path is the config file.
	Path string
	// LastGoodPath is the copy of the last valid config file.
	LastGoodPath string

	// mu guards loggedErr, cached and cachedData. No other lock is taken while it is held.
	// Current holds it while it reads the config file and the copy and, if the config
	// file has changed, while it writes and fsyncs the copy. Peek does not take it.
	mu sync.Mutex
	// loggedErr is the text of the last error that was logged.
	loggedErr string
	// cached is the config that was parsed from cachedData. It is nil unless
	// the config file was valid and was copied to LastGoodPath.
	cached     *Config
	cachedData []byte
}

// NodeSource returns a Source for the node's config file, which the shim, the agent and the gate all use.
func NodeSource() *Source {
	return &Source{Path: paths.Config, LastGoodPath: paths.LastGoodConfig}
}

// Peek returns the effective config, and writes nothing. If the config file is invalid or
// unreadable, Peek returns that error together with the last good config or the defaults.
func (s *Source) Peek() (Config, error) {
	cfg, _, err := s.read()
	return cfg, err
}

// Current returns the effective config, and saves a copy of the config file if the file is valid.
// It logs an error only once, until the error changes or is fixed.
func (s *Source) Current(ctx context.Context) Config {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Without the cache, parsing would take a third of the time that a shim needs to handle a notice.
	if s.isCacheValidLocked() {
		return *s.cached
	}
	s.cached = nil

	cfg, data, err := s.read()
	if err != nil {
		s.logOnceLocked(ctx, err, "invalid config file; using the last good config")
		return cfg
	}
	if err := s.saveLastGoodLocked(data); err != nil {
		s.logOnceLocked(ctx, err, "cannot save a copy of the config file")
		return cfg
	}

	s.loggedErr = ""
	s.cached = &cfg
	s.cachedData = data
	return cfg
}

// isCacheValidLocked reports whether the config file still has the content that s.cached was parsed from.
// A missing file counts as an empty file.
func (s *Source) isCacheValidLocked() bool {
	data, err := readBounded(s.Path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	return s.cached != nil && bytes.Equal(data, s.cachedData)
}

// logOnceLocked logs an error, unless it is the same as the last error that was logged.
func (s *Source) logOnceLocked(ctx context.Context, err error, message string) {
	if err.Error() == s.loggedErr {
		return
	}
	s.loggedErr = err.Error()
	log.G(ctx).WithError(err).Error(message)
}

// read returns the effective config and the content of the config file. A missing file means the
// defaults. For an invalid or unreadable file, read returns the last good config and the error.
func (s *Source) read() (Config, []byte, error) {
	cfg, data, err := ReadFile(s.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return Default(), nil, nil
	}
	if err != nil {
		return s.lastGoodOrDefault(), nil, err
	}
	return cfg, data, nil
}

// lastGoodOrDefault returns the config in the last good copy, or the defaults if there is no usable copy.
func (s *Source) lastGoodOrDefault() Config {
	data, err := readBounded(s.LastGoodPath)
	if err != nil {
		return Default()
	}
	cfg, err := parseIgnoringUnknownKeys(data)
	if err != nil {
		return Default()
	}
	return cfg
}

// saveLastGoodLocked writes data to the last good copy, unless the copy already has that content.
// A missing copy counts as an empty copy, because both mean the defaults.
func (s *Source) saveLastGoodLocked(data []byte) error {
	if saved, _ := os.ReadFile(s.LastGoodPath); bytes.Equal(saved, data) {
		return nil
	}
	return statefile.Write(s.LastGoodPath, data)
}
