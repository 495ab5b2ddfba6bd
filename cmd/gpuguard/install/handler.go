package install

import (
	"cmp"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// runcHandler is the name of containerd's built-in runtime handler.
const runcHandler = "runc"

// checkShimInstalled verifies that the shim, and the hook binary in the same directory, are executable.
func checkShimInstalled(shimPath string) error {
	hookPath := filepath.Join(filepath.Dir(shimPath), paths.HookBinary)
	for _, path := range []string{shimPath, hookPath} {
		if _, err := exec.LookPath(path); err != nil {
			return fmt.Errorf("the shim and its hook must be installed beside gpuguard: %w", err)
		}
	}
	return nil
}

// hasUsableShim reports whether a handler runs gpuguard's shim. If the handler gives the shim's path,
// the shim must be installed there.
func hasUsableShim(handler containerd.Handler) bool {
	if !handler.IsGuarded() {
		return false
	}
	return handler.Path == "" || checkShimInstalled(handler.Path) == nil
}

// chooseBaseHandler returns the name of the handler that gpuguard's handler is cloned from, which must
// use containerd's runc shim. If no name is requested, it prefers the default handler. It falls back to
// "runc" if the default handler has its own shim, as Kata and gVisor do.
func chooseBaseHandler(handlers containerd.Handlers, requested string) (string, error) {
	var usable []string
	for _, name := range slices.Sorted(maps.Keys(handlers.ByName)) {
		handler := handlers.ByName[name]
		if handler.Type == containerd.RuncType && !handler.IsGuarded() {
			usable = append(usable, name)
		}
	}

	candidates := []string{requested}
	if requested == "" {
		candidates = []string{handlers.Default, runcHandler}
	}
	for _, name := range candidates {
		if slices.Contains(usable, name) {
			return name, nil
		}
	}
	return "", fmt.Errorf("containerd has no handler %q of type %s to clone; give --from-handler one of %q",
		candidates[0], containerd.RuncType, usable)
}

// cloneHandler returns a copy of base that runs the shim at shimPath, and passes on the annotations
// that the shim needs.
func cloneHandler(base table, shimPath string) table {
	handler := withoutEmptyValues(base)
	// containerd 2 renames sandbox_mode to sandboxer. "podsandbox" is the default of both, so omit it.
	for _, key := range []string{"sandbox_mode", "sandboxer"} {
		if handler[key] == "podsandbox" {
			delete(handler, key)
		}
	}
	handler["runtime_path"] = shimPath
	addToList(handler, "pod_annotations", containerd.PodAnnotations)
	addToList(handler, "container_annotations", containerd.ContainerAnnotations)

	// containerd takes the cgroup driver of the whole node from the first handler that has options.
	// So the clone must have options if the base handler has them, and must have none otherwise.
	if baseOptions, _ := base["options"].(table); len(baseOptions) > 0 {
		options := withoutEmptyValues(baseOptions)
		options["SystemdCgroup"] = cmp.Or(baseOptions["SystemdCgroup"], any(false))
		handler["options"] = options
	}
	return handler
}

// addToList adds to the list t[key] the values that it lacks. It does not modify the old list, which
// other tables may share.
func addToList(t table, key string, values []string) {
	list, _ := t[key].([]any)
	for _, value := range values {
		if !slices.Contains(list, any(value)) {
			list = append(slices.Clip(list), value)
		}
	}
	t[key] = list
}

// withoutEmptyValues returns a shallow copy of t without zero values, empty lists and empty tables.
func withoutEmptyValues(t table) table {
	kept := table{}
	for key, value := range t {
		if !isEmptyValue(value) {
			kept[key] = value
		}
	}
	return kept
}

func isEmptyValue(value any) bool {
	v := reflect.ValueOf(value)
	if v.Kind() == reflect.Slice || v.Kind() == reflect.Map {
		return v.Len() == 0
	}
	return v.IsZero()
}

// formatHandler returns a handler as TOML. It writes no headers for the parent tables, because the
// file may already have them, and TOML forbids a repeated header.
func formatHandler(section, name string, handler table) (string, error) {
	key := handlerKey(section, name)
	withoutOptions := maps.Clone(handler)
	delete(withoutOptions, "options")
	text, err := formatTable(key, withoutOptions)
	if err != nil {
		return text, err
	}

	options, _ := handler["options"].(table)
	if len(options) == 0 {
		return text, nil
	}
	optionsText, err := formatTable(append(key, "options"), options)
	return text + optionsText, err
}

// formatTable returns t as TOML under one header. Nested tables are written inline.
func formatTable(key confedit.Key, t table) (string, error) {
	var body strings.Builder
	err := toml.NewEncoder(&body).SetTablesInline(true).Encode(t)
	return fmt.Sprintf("[%s]\n%s", key, &body), err
}

// deleteHandler deletes gpuguard's handler from a containerd config of any version. It needs no block markers.
func deleteHandler(text string) (string, error) {
	for _, section := range criSections {
		var err error
		text, err = confedit.Delete(text, handlerKey(section, containerd.HandlerName))
		if err != nil {
			return "", err
		}
	}
	return text, nil
}
