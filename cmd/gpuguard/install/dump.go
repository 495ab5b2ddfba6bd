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

// The table that has CRI's handlers, by the version of the file.
const (
	sectionV1 = "cri"
	sectionV2 = "io.containerd.grpc.v1.cri"
	sectionV3 = "io.containerd.cri.v1.runtime"
)

var criSections = []string{sectionV1, sectionV2, sectionV3}

// sectionsOf returns the names to try. A file with no version may have been written for any.
func sectionsOf(version int) []string {
	switch {
	case version < 2:
		return criSections
	case version == 2:
		return []string{sectionV2}
	default:
		return []string{sectionV3}
	}
}

func handlerKey(section, name string) confedit.Key {
	return confedit.Key{"plugins", section, "containerd", "runtimes", name}
}

// table is one of TOML's.
type table = map[string]any

// dump is the output of "containerd config dump".
type dump struct {
	version  int
	section  string
	handlers containerd.Handlers
	all      table
}

func parseDump(text string) (dump, error) {
	type cri struct {
		Containerd containerd.Handlers `toml:"containerd"`
	}
	var typed struct {
		Version  int      `toml:"version"`
		Disabled []string `toml:"disabled_plugins"`
		Plugins  struct {
			V2 cri `toml:"io.containerd.grpc.v1.cri"`
			V3 cri `toml:"io.containerd.cri.v1.runtime"`
		} `toml:"plugins"`
	}
	var d dump
	if err := errors.Join(confedit.DecodeTOML(text, &typed), confedit.DecodeTOML(text, &d.all)); err != nil {
		return d, fmt.Errorf("read containerd's dump of its settings: %w", err)
	}
	if d.version, d.section, d.handlers = typed.Version, sectionV3, typed.Plugins.V3.Containerd; d.version < 3 {
		d.section, d.handlers = sectionV2, typed.Plugins.V2.Containerd
	}
	if len(d.handlers.ByName) == 0 || slices.ContainsFunc(typed.Disabled, func(name string) bool { return slices.Contains(criSections, name) }) {
		return d, errors.New("containerd's CRI plugin is off, so kubelet cannot use it; take it out of disabled_plugins")
	}
	// It has the names of the copies.
	delete(d.all, "imports")
	return d, nil
}

// handler returns all the settings of one.
func (d dump) handler(name string) table {
	found := d.all
	for _, part := range handlerKey(d.section, name) {
		found, _ = found[part].(table)
	}
	return found
}

// differences lists the keys that two dumps differ in, but for those of gpuguard's handler.
func (d dump) differences(other dump) []string {
	own := handlerKey(d.section, containerd.HandlerName).String()
	return slices.DeleteFunc(differingKeys(nil, d.all, other.all), func(key string) bool { return key == own || strings.HasPrefix(key, own+".") })
}

func differingKeys(path confedit.Key, a, b any) (keys []string) {
	left, isTable := a.(table)
	right, bothTables := b.(table)
	if !isTable || !bothTables {
		if !reflect.DeepEqual(a, b) {
			keys = append(keys, path.String())
		}
		return keys
	}
	either := maps.Clone(left)
	maps.Copy(either, right)
	for _, name := range slices.Sorted(maps.Keys(either)) {
		keys = append(keys, differingKeys(append(slices.Clip(path), name), left[name], right[name])...)
	}
	return keys
}
