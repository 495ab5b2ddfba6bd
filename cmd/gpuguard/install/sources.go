package install

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
)

// source is one of the config files that containerd loads. Its exported fields are decoded from its text.
type source struct {
	path string
	text string

	Version int            `toml:"version"`
	Imports []string       `toml:"imports"`
	Plugins map[string]any `toml:"plugins"`
}

func (s source) configuresCRI() bool {
	return slices.ContainsFunc(criSections, func(section string) bool { return s.Plugins[section] != nil })
}

// importPatterns returns the file's imports as absolute paths, which may contain wildcards.
func (s source) importPatterns() []string {
	var patterns []string
	for _, pattern := range s.Imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(s.path), pattern)
		}
		patterns = append(patterns, filepath.Clean(pattern))
	}
	return patterns
}

// importedPaths returns the paths of the files that s imports, with wildcards expanded in the draft.
func (s source) importedPaths(files draft) ([]string, error) {
	var imported []string
	for _, pattern := range s.importPatterns() {
		if !strings.Contains(pattern, "*") {
			imported = append(imported, pattern)
			continue
		}
		matches, err := files.glob(pattern)
		if err != nil {
			return nil, fmt.Errorf("%s: import %q: %w", s.path, pattern, err)
		}
		imported = append(imported, matches...)
	}
	return imported, nil
}

// loadSources returns the main config file and all files that it imports, directly or indirectly, in the
// order in which containerd loads them. It returns no sources if the main file does not exist.
func loadSources(files draft, mainPath string) ([]source, error) {
	var sources []source
	loaded := map[string]bool{}
	queue := []string{mainPath}
	for len(queue) > 0 {
		path := queue[0]
		queue = queue[1:]
		if loaded[path] {
			continue
		}
		loaded[path] = true

		file, err := files.read(path)
		if err != nil {
			return nil, err
		}
		if !file.exists {
			if path == mainPath {
				return nil, nil
			}
			return nil, fmt.Errorf("containerd's config imports %s, which does not exist", path)
		}

		s := source{path: path, text: file.text}
		if err := confedit.DecodeTOML(s.text, &s); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		imported, err := s.importedPaths(files)
		if err != nil {
			return nil, err
		}
		queue = append(queue, imported...)
		sources = append(sources, s)
	}
	return sources, nil
}
