package install

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/config"
)

// Feature is one of gpuguard's features. Its value is the name of the feature's table in the config.
type Feature string

// The features.
const (
	Fence      Feature = "fence"
	Reserve    Feature = "reserve"
	Checkpoint Feature = "checkpoint"
)

// Features lists all features.
var Features = []Feature{Fence, Reserve, Checkpoint}

// Options describes the wanted state of the node. An option that is not given keeps its value from the
// previous run, which is stored in the install record.
type Options struct {
	// Remove requests an uninstall.
	Remove bool `json:"-"`
	// Reset discards the options of the previous run.
	Reset bool `json:"-"`

	// Without lists the features to turn off. Nil means not given, and an empty list enables all features.
	Without []Feature `json:"without,omitempty"`
	// Mode is the mode of the enabled features. If it is empty, the config file sets their modes.
	Mode config.Mode `json:"mode,omitempty"`
	// Settings are additional settings for gpuguard's config, each as "table.key=value".
	Settings []string `json:"settings,omitempty"`
	// FromHandler names the runtime handler to clone, in place of containerd's default handler.
	FromHandler string `json:"fromHandler,omitempty"`
}

func (o Options) enables(feature Feature) bool {
	return !o.Remove && !slices.Contains(o.Without, feature)
}

// needsHandler reports whether a feature is enabled that runs in the shim, and so needs the runtime handler.
func (o Options) needsHandler() bool {
	return o.enables(Fence) || o.enables(Checkpoint)
}

// mergeWith returns o, with the options that o does not give taken from the previous run. As a result,
// "gpuguard install" without flags repairs a node and changes none of the operator's choices.
func (o Options) mergeWith(previous Options) Options {
	if o.Reset {
		return o
	}

	// A previous --set is dropped if o sets the same key, with --set, --mode or --without.
	var overridden []string
	for _, setting := range o.Settings {
		overridden = append(overridden, settingName(setting))
	}
	for _, feature := range Features {
		if o.Mode != "" || !o.enables(feature) {
			overridden = append(overridden, string(feature)+".mode")
		}
	}
	kept := slices.DeleteFunc(slices.Clone(previous.Settings), func(setting string) bool {
		return slices.Contains(overridden, settingName(setting))
	})
	o.Settings = append(kept, o.Settings...)

	if o.Without == nil {
		o.Without = previous.Without
	}
	o.Mode = cmp.Or(o.Mode, previous.Mode)
	o.FromHandler = cmp.Or(o.FromHandler, previous.FromHandler)
	return o
}

// settingName returns the "table.key" of a "table.key=value".
func settingName(setting string) string {
	name, _, _ := strings.Cut(setting, "=")
	return strings.TrimSpace(name)
}

// flags returns the options as flags of "gpuguard install".
func (o Options) flags() string {
	var flags []string
	for _, feature := range o.Without {
		flags = append(flags, "--without "+string(feature))
	}
	if o.Mode != "" {
		flags = append(flags, "--mode "+string(o.Mode))
	}
	if o.FromHandler != "" {
		flags = append(flags, fmt.Sprintf("--from-handler %q", o.FromHandler))
	}
	for _, setting := range o.Settings {
		flags = append(flags, fmt.Sprintf("--set %q", setting))
	}
	return strings.Join(flags, " ")
}
