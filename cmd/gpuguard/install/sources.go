package install

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
)

// source is one of the files that containerd loads.
type source struct {
	path, text string

	Version int            `toml:"version"`
	Imports []string       `toml:"imports"`
	Plugins map[string]any `toml:"plugins"`
}

func (s source) configuresCRI() bool {
	return slices.ContainsFunc(criSections, func(section string) bool { return s.Plugins[section] != nil })
}

// importPatterns returns its imports as absolute paths.
func (s source) importPatterns() (patterns []string) {
	for _, pattern := range s.Imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(s.path), pattern)
		}
		patterns = append(patterns, filepath.Clean(pattern))
	}
	return patterns
}

// loadSources follows the imports of the main file, in containerd's order. It returns none if that file is missing.
func loadSources(files draft, main string) (sources []source, _ error) {
	for pending := []string{main}; len(pending) > 0; pending = pending[1:] {
		s := source{path: pending[0]}
		if slices.ContainsFunc(sources, func(loaded source) bool { return loaded.path == s.path }) {
			continue
		}
		file, err := files.read(s.path)
		if err != nil || !file.exists && s.path == main {
			return nil, err
		}
		if !file.exists {
			return nil, fmt.Errorf("containerd's settings import %s, which does not exist", s.path)
		}
		s.text = file.text
		if err := confedit.DecodeTOML(s.text, &s); err != nil {
			return nil, fmt.Errorf("%s: %w", s.path, err)
		}
		for _, pattern := range s.importPatterns() {
			matches := []string{pattern}
			if strings.Contains(pattern, "*") {
				if matches, err = files.glob(pattern); err != nil {
					return nil, fmt.Errorf("%s: import %q: %w", s.path, pattern, err)
				}
			}
			pending = append(pending, matches...)
		}
		sources = append(sources, s)
	}
	return sources, nil
}
