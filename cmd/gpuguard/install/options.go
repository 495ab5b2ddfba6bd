package install

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/config"
)

// Feature is one of gpuguard's three, by its table in the settings.
type Feature string

// The jobs.
const (
	Fence      Feature = "fence"
	Reserve    Feature = "reserve"
	Checkpoint Feature = "checkpoint"
)

// Features are all of them.
var Features = []Feature{Fence, Reserve, Checkpoint}

// Options is what the node is to have. What it leaves out stays as the last run had it.
type Options struct {
	// Remove asks for nothing at all, and Reset leaves out the last run.
	Remove, Reset bool `json:"-"`

	// Without is nil if it is left out.
	Without []Feature `json:"without,omitempty"`
	// Mode is that of the other jobs. When empty, the settings file decides.
	Mode config.Mode `json:"mode,omitempty"`
	// Settings are further ones, as "table.key=value".
	Settings []string `json:"settings,omitempty"`
	// FromHandler names the handler to clone, in place of the default one.
	FromHandler string `json:"fromHandler,omitempty"`
}

func (w Options) enables(job Feature) bool { return !w.Remove && !slices.Contains(w.Without, job) }

func (w Options) needsHandler() bool { return w.enables(Fence) || w.enables(Checkpoint) }

// mergeWith lays the wish over an earlier one, so that a bare run mends the node and changes no choice.
func (w Options) mergeWith(earlier Options) Options {
	if w.Reset {
		return w
	}
	var replaced []string
	for _, setting := range w.Settings {
		replaced = append(replaced, settingName(setting))
	}
	for _, job := range Features {
		if w.Mode != "" || !w.enables(job) {
			replaced = append(replaced, string(job)+".mode")
		}
	}
	kept := slices.DeleteFunc(slices.Clone(earlier.Settings), func(setting string) bool { return slices.Contains(replaced, settingName(setting)) })
	if w.Without == nil {
		w.Without = earlier.Without
	}
	w.Mode, w.FromHandler, w.Settings = cmp.Or(w.Mode, earlier.Mode), cmp.Or(w.FromHandler, earlier.FromHandler), append(kept, w.Settings...)
	return w
}

func settingName(setting string) string {
	name, _, _ := strings.Cut(setting, "=")
	return strings.TrimSpace(name)
}

// flags spells the wish as a command line would.
func (w Options) flags() string {
	var flags []string
	for _, job := range w.Without {
		flags = append(flags, "--without "+string(job))
	}
	if w.Mode != "" {
		flags = append(flags, "--mode "+string(w.Mode))
	}
	if w.FromHandler != "" {
		flags = append(flags, fmt.Sprintf("--from-handler %q", w.FromHandler))
	}
	for _, setting := range w.Settings {
		flags = append(flags, fmt.Sprintf("--set %q", setting))
	}
	return strings.Join(flags, " ")
}
