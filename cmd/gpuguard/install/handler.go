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

func checkPrograms(shim string) error {
	for _, path := range []string{shim, filepath.Join(filepath.Dir(shim), paths.HookBinary)} {
		if _, err := exec.LookPath(path); err != nil {
			return fmt.Errorf("the shim and its hook must be installed beside gpuguard: %w", err)
		}
	}
	return nil
}

// chooseBaseHandler names the handler that gpuguard's is cloned from: the default one,
// unless that has a shim of its own, as Kata and gVisor do.
func chooseBaseHandler(handlers containerd.Handlers, named string) (string, error) {
	candidates := []string{named}
	if named == "" {
		candidates = []string{handlers.Default, "runc"}
	}
	usesStockShim := func(name string) bool {
		h := handlers.ByName[name]
		return h.Type == containerd.RuncType && !h.IsGuarded()
	}
	if at := slices.IndexFunc(candidates, usesStockShim); at >= 0 {
		return candidates[at], nil
	}
	fitting := slices.DeleteFunc(slices.Sorted(maps.Keys(handlers.ByName)), func(name string) bool { return !usesStockShim(name) })
	return "", fmt.Errorf("containerd has no handler %q of type %s to clone; give --from-handler one of %q", candidates[0], containerd.RuncType, fitting)
}

// cloneHandler returns gpuguard's handler, with all else that the model has.
func cloneHandler(model table, shim string) table {
	handler := withoutEmpty(model)
	// Under either name this is the default, and containerd 2 renames it.
	maps.DeleteFunc(handler, func(key string, value any) bool {
		return (key == "sandbox_mode" || key == "sandboxer") && value == "podsandbox"
	})
	handler["runtime_path"] = shim
	for key, patterns := range map[string][]string{"pod_annotations": containerd.PodAnnotations, "container_annotations": containerd.ContainerAnnotations} {
		passed, _ := handler[key].([]any)
		for _, pattern := range patterns {
			if !slices.Contains(passed, any(pattern)) {
				passed = append(slices.Clip(passed), pattern)
			}
		}
		handler[key] = passed
	}
	// The first handler that has options decides the whole node's cgroup driver, so
	// this one has them exactly if its model has.
	if options, _ := model["options"].(table); len(options) > 0 {
		kept := withoutEmpty(options)
		kept["SystemdCgroup"] = cmp.Or(options["SystemdCgroup"], any(false))
		handler["options"] = kept
	}
	return handler
}

func withoutEmpty(t table) table {
	kept := table{}
	for key, value := range t {
		if v := reflect.ValueOf(value); !v.IsZero() && (v.Kind() != reflect.Slice && v.Kind() != reflect.Map || v.Len() > 0) {
			kept[key] = value
		}
	}
	return kept
}

// formatHandler writes no header above the handler's own, since the file may have those already.
func formatHandler(section, name string, handler table) (string, error) {
	key, plain := handlerKey(section, name), maps.Clone(handler)
	delete(plain, "options")
	text, err := formatTable(key, plain)
	if options, _ := handler["options"].(table); len(options) > 0 && err == nil {
		var more string
		more, err = formatTable(append(key, "options"), options)
		text += more
	}
	return text, err
}

func formatTable(key confedit.Key, t table) (string, error) {
	var body strings.Builder
	err := toml.NewEncoder(&body).SetTablesInline(true).Encode(t)
	return fmt.Sprintf("[%s]\n%s", key, &body), err
}

func deleteHandler(text string) (_ string, err error) {
	for _, section := range criSections {
		if text, err = confedit.Delete(text, handlerKey(section, containerd.HandlerName)); err != nil {
			return "", err
		}
	}
	return text, nil
}
