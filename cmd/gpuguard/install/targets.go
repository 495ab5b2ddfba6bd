package install

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
)

const (
	// rancherBase has k3s write all its own settings, which a copy would freeze.
	rancherBase = `{{ template "base" . }}`
	dropInName  = "gpuguard.toml"
)

// configTarget is a place where the handler might go.
type configTarget struct {
	// firstLine starts the file if it has to be made.
	path, firstLine, section string
	// endsUpIn is the file that containerd reads it from, where a distribution makes that from path.
	endsUpIn string
}

// configTargets lists the places to try, the best first.
func (p *Plan) configTargets(sources []source, newest int) (configTargets []configTarget) {
	main := source{path: p.layout.Containerd.Config, Version: newest}
	if len(sources) > 0 {
		main = sources[0]
	}
	versionLine := fmt.Sprintf("version = %d", main.Version)
	add := func(path, firstLine, endsUpIn string, version int) {
		for _, section := range sectionsOf(version) {
			configTargets = append(configTargets, configTarget{path, firstLine, section, endsUpIn})
		}
	}
	// Before containerd 2.0, the last file with a section for CRI replaces those of all the others.
	owners := slices.DeleteFunc(slices.Clone(sources), func(s source) bool { return !s.configuresCRI() })
	slices.Reverse(owners)

	dir := filepath.Dir(main.path)
	switch d := p.layout.Distribution; {
	case d.isRancher():
		for _, pattern := range main.importPatterns() {
			if strings.HasSuffix(pattern, ".toml.d/*.toml") {
				add(filepath.Join(filepath.Dir(pattern), dropInName), versionLine, "", main.Version)
			}
		}
		add(rancherTemplate(dir, main.Version), rancherBase, main.path, main.Version)
	case d == MicroK8s:
		add(filepath.Join(dir, "containerd-template.toml"), "", main.path, main.Version)
	case d == K0s && strings.HasPrefix(main.text, "# k0s_managed=true"):
		add(filepath.Join(dir, "containerd.d", dropInName), versionLine, append(owners, main)[0].path, main.Version)
	default:
		add(main.path, versionLine, "", main.Version)
		for _, s := range owners {
			add(s.path, "", "", cmp.Or(s.Version, main.Version))
		}
	}
	return configTargets
}

func rancherTemplate(dir string, version int) string {
	if version < 3 {
		return filepath.Join(dir, "config.toml.tmpl")
	}
	return filepath.Join(dir, "config-v3.toml.tmpl")
}

// isGenerated reports whether the distribution makes a file that containerd loads from others.
func (s NodeLayout) isGenerated(path string) bool {
	return s.Distribution != Stock && s.Distribution != EKS && (path == s.Containerd.Config || filepath.Base(path) == "containerd-cri.toml")
}

// containerdFiles lists those that may have a block.
func (p *Plan) containerdFiles() (files []string) {
	dir := filepath.Dir(p.layout.Containerd.Config)
	switch d := p.layout.Distribution; {
	case d.isRancher():
		files = []string{rancherTemplate(dir, 2), rancherTemplate(dir, 3)}
	case d == MicroK8s:
		files = []string{filepath.Join(dir, "containerd-template.toml")}
	case d == K0s:
		files = []string{filepath.Join(dir, "containerd.d", dropInName)}
	}
	// A fault is reported where the sources are needed.
	sources, _ := loadSources(p.draft, p.layout.Containerd.Config)
	for _, s := range sources {
		if !p.layout.isGenerated(s.path) {
			files = append(files, s.path)
		}
	}
	return files
}

// rancherHandler is for a k3s that has yet to start, and leaves the cgroup driver to its template.
func rancherHandler(version int, shim string) (string, error) {
	section := sectionsOf(version)[0]
	lines, err := formatHandler(section, containerd.HandlerName, cloneHandler(table{"runtime_type": containerd.RuncType}, shim))
	return fmt.Sprintf("%s[%s.options]\nSystemdCgroup = {{ .SystemdCgroup }}\n", lines, handlerKey(section, containerd.HandlerName)), err
}

// addToRancherTemplates does not know the release, which takes the newest template that it understands.
func (p *Plan) addToRancherTemplates() error {
	dir, versions := filepath.Dir(p.layout.Containerd.Config), []int{2, 3}
	old, oldErr := p.draft.read(rancherTemplate(dir, 2))
	current, err := p.draft.read(rancherTemplate(dir, 3))
	if err := cmp.Or(oldErr, err); err != nil {
		return err
	}
	// A newer template would hide the operator's.
	if old.exists && !current.exists {
		versions = versions[:1]
	}
	for _, version := range versions {
		lines, err := rancherHandler(version, p.layout.Shim)
		if err := cmp.Or(err, p.draft.append(PartContainerd, rancherTemplate(dir, version), rancherBase, lines)); err != nil {
			return err
		}
	}
	p.note("%s has yet to start, so containerd has not judged the edit. Run gpuguard doctor on the first node.", p.layout.Distribution)
	return nil
}
