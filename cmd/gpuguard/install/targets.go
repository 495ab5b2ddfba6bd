package install

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

const (
	containerdDropInName = "gpuguard.toml"
	// These paths are relative to the directory of containerd's main config file.
	microK8sTemplate = "containerd-template.toml"
	k0sDropIn        = "containerd.d/" + containerdDropInName
	// k0sManagedMarker starts a containerd config that k0s generates.
	k0sManagedMarker = "# k0s_managed=true"
)

// configTarget is a file and a section to which the handler might be added.
type configTarget struct {
	path string
	// firstLine starts the file if the file has to be created.
	firstLine string
	// section is the name of the CRI section.
	section string
	// generatedPath is the file that containerd loads, if the distribution generates that file from path.
	generatedPath string
}

// inSections returns one copy of the target for each CRI section that a file of the given version may use.
func (t configTarget) inSections(version int) []configTarget {
	var targets []configTarget
	for _, section := range sectionsForVersion(version) {
		t.section = section
		targets = append(targets, t)
	}
	return targets
}

// configTargets returns the targets to try for the handler, the best first.
// defaultVersion is the config version to use if the main config file does not exist.
func (l NodeLayout) configTargets(sources []source, defaultVersion int) []configTarget {
	main := source{path: l.Containerd.Config, Version: defaultVersion}
	if len(sources) > 0 {
		main = sources[0]
	}
	dir := filepath.Dir(main.path)

	// Before containerd 2.0, the last file with a CRI section replaces the CRI sections of all other
	// files. So list the files that have such a section, the last first.
	var criSources []source
	for _, s := range slices.Backward(sources) {
		if s.configuresCRI() {
			criSources = append(criSources, s)
		}
	}

	switch {
	case l.Distribution.isRancher():
		return rancherTargets(main)

	case l.Distribution == MicroK8s:
		template := configTarget{path: filepath.Join(dir, microK8sTemplate), generatedPath: main.path}
		return template.inSections(main.Version)

	case l.Distribution == K0s && strings.HasPrefix(main.text, k0sManagedMarker):
		// k0s merges its drop-ins into the file that has the CRI section.
		dropIn := configTarget{
			path:          filepath.Join(dir, k0sDropIn),
			firstLine:     versionLine(main.Version),
			generatedPath: main.path,
		}
		if len(criSources) > 0 {
			dropIn.generatedPath = criSources[0].path
		}
		return dropIn.inSections(main.Version)

	default:
		mainFile := configTarget{path: main.path, firstLine: versionLine(main.Version)}
		targets := mainFile.inSections(main.Version)
		for _, s := range criSources {
			version := cmp.Or(s.Version, main.Version)
			targets = append(targets, configTarget{path: s.path}.inSections(version)...)
		}
		return targets
	}
}

func versionLine(version int) string {
	return fmt.Sprintf("version = %d", version)
}

// isGenerated reports whether the distribution generates a containerd config file from a template or
// from drop-ins. An edit of such a file would be lost.
func (l NodeLayout) isGenerated(path string) bool {
	if l.Distribution == Stock || l.Distribution == EKS {
		return false
	}
	return path == l.Containerd.Config || filepath.Base(path) == "containerd-cri.toml"
}

// containerdFiles returns the files to which an earlier run may have added the handler.
func (l NodeLayout) containerdFiles(files draft) []string {
	var candidates []string
	dir := filepath.Dir(l.Containerd.Config)
	switch {
	case l.Distribution.isRancher():
		candidates = []string{rancherTemplatePath(dir, 2), rancherTemplatePath(dir, 3)}
	case l.Distribution == MicroK8s:
		candidates = []string{filepath.Join(dir, microK8sTemplate)}
	case l.Distribution == K0s:
		candidates = []string{filepath.Join(dir, k0sDropIn)}
	}

	// planContainerd loads the sources again if it needs them, and reports any error.
	sources, _ := loadSources(files, l.Containerd.Config)
	for _, s := range sources {
		if !l.isGenerated(s.path) {
			candidates = append(candidates, s.path)
		}
	}
	return candidates
}
