package install

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/containerd"
)

// The name of the plugin section that holds CRI's runtime handlers, in each version of containerd's config.
const (
	sectionV1 = "cri"
	sectionV2 = "io.containerd.grpc.v1.cri"
	sectionV3 = "io.containerd.cri.v1.runtime"
)

var criSections = []string{sectionV1, sectionV2, sectionV3}

func isCRISection(name string) bool {
	return slices.Contains(criSections, name)
}

// sectionsForVersion returns the CRI section names to try in a config file of the given version.
// A file that declares no version may have been written for any version.
func sectionsForVersion(version int) []string {
	switch {
	case version < 2:
		return criSections
	case version == 2:
		return []string{sectionV2}
	default:
		return []string{sectionV3}
	}
}

// handlerKey returns the TOML key of a runtime handler.
func handlerKey(section, name string) confedit.Key {
	return confedit.Key{"plugins", section, "containerd", "runtimes", name}
}

// table is a decoded TOML table.
type table = map[string]any

// configDump is the parsed output of "containerd config dump".
type configDump struct {
	version int
	// section is the name of the CRI section in this version.
	section  string
	handlers containerd.Handlers
	// root is the whole config, except for its imports.
	root table
}

// parseDump parses the output of "containerd config dump". It returns an error if CRI is disabled.
func parseDump(text string) (configDump, error) {
	type criConfig struct {
		Containerd containerd.Handlers `toml:"containerd"`
	}
	var typed struct {
		Version         int      `toml:"version"`
		DisabledPlugins []string `toml:"disabled_plugins"`
		Plugins         struct {
			V2 criConfig `toml:"io.containerd.grpc.v1.cri"`
			V3 criConfig `toml:"io.containerd.cri.v1.runtime"`
		} `toml:"plugins"`
	}
	var root table
	for _, into := range []any{&typed, &root} {
		if err := confedit.DecodeTOML(text, into); err != nil {
			return configDump{}, fmt.Errorf("parse containerd's config dump: %w", err)
		}
	}
	// The imports are the paths of temporary copies, which differ in every dump.
	delete(root, "imports")

	dump := configDump{version: typed.Version, root: root}
	if typed.Version < 3 {
		dump.section = sectionV2
		dump.handlers = typed.Plugins.V2.Containerd
	} else {
		dump.section = sectionV3
		dump.handlers = typed.Plugins.V3.Containerd
	}

	if len(dump.handlers.ByName) == 0 || slices.ContainsFunc(typed.DisabledPlugins, isCRISection) {
		return configDump{}, errors.New("containerd's CRI plugin is off, so kubelet cannot use it; " +
			"remove it from disabled_plugins")
	}
	return dump, nil
}

// handlerTable returns all the settings of a runtime handler, or nil if there is no such handler.
func (d configDump) handlerTable(name string) table {
	current := d.root
	for _, part := range handlerKey(d.section, name) {
		current, _ = current[part].(table)
	}
	return current
}

// differences returns the keys whose values differ between two dumps. It ignores gpuguard's handler.
func (d configDump) differences(other configDump) []string {
	ignored := handlerKey(d.section, containerd.HandlerName).String()
	keys := differingKeys(nil, d.root, other.root)
	return slices.DeleteFunc(keys, func(key string) bool {
		return key == ignored || strings.HasPrefix(key, ignored+".")
	})
}

// differingKeys compares a and b, which are two values of key, and returns the full keys that differ.
func differingKeys(key confedit.Key, a, b any) []string {
	tableA, aIsTable := a.(table)
	tableB, bIsTable := b.(table)
	if !aIsTable || !bIsTable {
		if reflect.DeepEqual(a, b) {
			return nil
		}
		return []string{key.String()}
	}

	union := maps.Clone(tableA)
	maps.Copy(union, tableB)
	var keys []string
	for _, name := range slices.Sorted(maps.Keys(union)) {
		childKey := append(slices.Clip(key), name)
		keys = append(keys, differingKeys(childKey, tableA[name], tableB[name])...)
	}
	return keys
}
