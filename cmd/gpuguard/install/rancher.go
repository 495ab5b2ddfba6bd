package install

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
)

// rancherBaseTemplate includes the default containerd config of k3s or RKE2 in a template. A copy of
// that config would miss the changes in later releases.
const rancherBaseTemplate = `{{ template "base" . }}`

// rancherTemplatePath returns the template from which k3s or RKE2 generates a config of the given version.
func rancherTemplatePath(dir string, version int) string {
	if version < 3 {
		return filepath.Join(dir, "config.toml.tmpl")
	}
	return filepath.Join(dir, "config-v3.toml.tmpl")
}

// rancherTargets returns the targets for k3s or RKE2: a drop-in, if the main config file imports a
// drop-in directory, and then the template.
func rancherTargets(main source) []configTarget {
	var targets []configTarget
	for _, pattern := range main.importPatterns() {
		if strings.HasSuffix(pattern, ".toml.d/*.toml") {
			dropIn := configTarget{
				path:      filepath.Join(filepath.Dir(pattern), containerdDropInName),
				firstLine: versionLine(main.Version),
			}
			targets = append(targets, dropIn.inSections(main.Version)...)
		}
	}

	template := configTarget{
		path:          rancherTemplatePath(filepath.Dir(main.path), main.Version),
		firstLine:     rancherBaseTemplate,
		generatedPath: main.path,
	}
	return append(targets, template.inSections(main.Version)...)
}

// formatRancherHandler returns the handler as template text, for a k3s or RKE2 that has not started yet.
// There is no handler to clone then, so a template variable supplies the cgroup driver.
func formatRancherHandler(version int, shimPath string) (string, error) {
	section := sectionsForVersion(version)[0]
	handler := cloneHandler(table{"runtime_type": containerd.RuncType}, shimPath)
	lines, err := formatHandler(section, containerd.HandlerName, handler)
	if err != nil {
		return "", err
	}
	key := handlerKey(section, containerd.HandlerName)
	return fmt.Sprintf("%s[%s.options]\nSystemdCgroup = {{ .SystemdCgroup }}\n", lines, key), nil
}

// addToRancherTemplates adds the handler to the templates of a k3s or RKE2 that has not started yet.
// The release is unknown, and each release uses the newest template that it supports. So the handler
// goes into the templates of both versions.
func (p *Plan) addToRancherTemplates() error {
	dir := filepath.Dir(p.layout.Containerd.Config)
	templateV2, err := p.draft.read(rancherTemplatePath(dir, 2))
	if err != nil {
		return err
	}
	templateV3, err := p.draft.read(rancherTemplatePath(dir, 3))
	if err != nil {
		return err
	}

	versions := []int{2, 3}
	// If the operator has only a version 2 template, a new version 3 template would override it.
	if templateV2.exists && !templateV3.exists {
		versions = []int{2}
	}
	for _, version := range versions {
		lines, err := formatRancherHandler(version, p.layout.Shim)
		if err != nil {
			return err
		}
		path := rancherTemplatePath(dir, version)
		if err := p.draft.appendBlock(PartContainerd, path, rancherBaseTemplate, lines); err != nil {
			return err
		}
	}

	p.addNote("%s has not started yet, so containerd has not validated the edit. "+
		"Run gpuguard doctor on the first node.", p.layout.Distribution)
	return nil
}
