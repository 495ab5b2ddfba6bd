// Package config parses the operator's config file and the gpuguard.io/ annotations of workloads.
package config

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Mode is how far one of the three jobs goes.
type Mode string

const (
	// Enforce does the job.
	Enforce Mode = "enforce"
	// Audit reports what the job would do and changes nothing.
	Audit Mode = "audit"
	// Off leaves the job out.
	Off Mode = "off"
)

// Config is the settings file. docs/reference.md describes each key.
type Config struct {
	Log        Log        `toml:"log"        json:"log"`
	Containerd Containerd `toml:"containerd" json:"containerd"`
	Kubelet    Kubelet    `toml:"kubelet"    json:"kubelet"`
	Fence      Fence      `toml:"fence"      json:"fence"`
	Reserve    Reserve    `toml:"reserve"    json:"reserve"`
	Checkpoint Checkpoint `toml:"checkpoint" json:"checkpoint"`
	Notices    Notices    `toml:"notices"    json:"notices"`
	Metrics    Metrics    `toml:"metrics" json:"metrics"`
}

// Metrics configures the agent's endpoint for Prometheus.
type Metrics struct {
	// Address is empty for no endpoint.
	Address string `toml:"address" json:"address"`
}

func (m Metrics) validate() error {
	host, port, err := net.SplitHostPort(m.Address)
	if _, portErr := strconv.ParseUint(port, 10, 16); m.Address != "" && (err != nil || portErr != nil || host != "" && host != "localhost" && net.ParseIP(host) == nil) {
		return fmt.Errorf(`metrics.address: %q is not an address such as "127.0.0.1:9479" or ":9479"`, m.Address)
	}
	return nil
}

// Log configures the services' logs. The shim follows containerd's level.
type Log struct {
	Level  string `toml:"level"  json:"level"`
	Format string `toml:"format" json:"format"`
}

// Containerd says how to reach containerd and its registries.
type Containerd struct {
	Address            string `toml:"address"              json:"address"`
	RegistryConfigPath string `toml:"registry_config_path" json:"registry_config_path"`
}

// Kubelet overrides what is otherwise read off the running kubelet.
type Kubelet struct {
	RootDir    string `toml:"root_dir"   json:"root_dir"`
	Kubeconfig string `toml:"kubeconfig" json:"kubeconfig"`
	NodeName   string `toml:"node_name"  json:"node_name"`
}

// LoadRootDir returns kubelet's directory: the one set here, or else the one that the agent has found.
func (k Kubelet) LoadRootDir() string {
	return cmp.Or(k.RootDir, eviction.LoadNodeConfig(paths.NodeConfig).KubeletRoot)
}

// Fence configures the GPU fence.
type Fence struct {
	Mode             Mode     `toml:"mode"              json:"mode"`
	ExemptNamespaces []string `toml:"exempt_namespaces" json:"exempt_namespaces"`
	CDISpecDirs      []string `toml:"cdi_spec_dirs"     json:"cdi_spec_dirs"`
	// DriverRoots are the places where the agent looks for the driver, in order.
	DriverRoots []string `toml:"driver_roots" json:"driver_roots"`
}

// Checkpoint configures the stop sequence.
type Checkpoint struct {
	Mode          Mode           `toml:"mode"            json:"mode"`
	MaxHold       units.Duration `toml:"max_hold"        json:"max_hold"`
	MaxHoldMemory units.Duration `toml:"max_hold_memory" json:"max_hold_memory"`
	// Defaults maps annotation names, without their prefix, to strings or numbers.
	Defaults map[string]any `toml:"defaults,omitempty" json:"defaults,omitempty"`
}

// Default returns the settings of a node with no file.
func Default() Config {
	return Config{
		Log:        Log{Level: "info", Format: "text"},
		Containerd: Containerd{Address: "/run/containerd/containerd.sock"},
		Fence: Fence{
			Mode:             Enforce,
			ExemptNamespaces: []string{},
			CDISpecDirs:      []string{"/etc/cdi", "/var/run/cdi"},
			// A driver container's, the host's own, and GKE's.
			DriverRoots: []string{"/run/nvidia/driver", "/", "/home/kubernetes/bin/nvidia"},
		},
		Reserve: defaultReserve(),
		Checkpoint: Checkpoint{
			Mode:          Enforce,
			MaxHold:       units.Duration{Duration: 90 * time.Second},
			MaxHoldMemory: units.Duration{Duration: 15 * time.Second},
		},
		Notices: defaultNotices(),
		Metrics: Metrics{Address: "127.0.0.1:9479"},
	}
}

// Annotations returns what a workload gets where it sets no annotation.
func (c Checkpoint) Annotations() (Annotations, error) {
	set := DefaultAnnotations()
	for name, value := range c.Defaults {
		if name == "gpus" || name == "nested" {
			return set, fmt.Errorf("checkpoint.defaults: %s is not a checkpoint annotation", name)
		}
		if err := set.Apply(name, fmt.Sprint(value)); err != nil {
			return set, fmt.Errorf("checkpoint.defaults: %q: %w", name, err)
		}
	}
	return set, nil
}

func (c Config) validate() error {
	_, defaultsErr := c.Checkpoint.Annotations()
	modes := []Mode{Enforce, Audit, Off}
	for _, err := range []error{
		checkOneOf("log.level", c.Log.Level, []string{"debug", "info", "warn", "error"}),
		checkOneOf("log.format", c.Log.Format, []string{"text", "json"}),
		checkOneOf("fence.mode", c.Fence.Mode, modes),
		checkOneOf("reserve.mode", c.Reserve.Mode, modes),
		checkOneOf("checkpoint.mode", c.Checkpoint.Mode, modes),
		checkAbsolute("containerd.address", c.Containerd.Address),
		checkNotGateSocket("containerd.address", c.Containerd.Address),
		checkAbsolute("containerd.registry_config_path", filepath.SplitList(c.Containerd.RegistryConfigPath)...),
		checkAbsoluteIfSet("kubelet.root_dir", c.Kubelet.RootDir),
		checkAbsoluteIfSet("kubelet.kubeconfig", c.Kubelet.Kubeconfig),
		checkAbsolute("fence.cdi_spec_dirs", c.Fence.CDISpecDirs...),
		checkAbsolute("fence.driver_roots", c.Fence.DriverRoots...),
		c.Reserve.validate(),
		c.Notices.validate(),
		c.Metrics.validate(),
		defaultsErr,
	} {
		if err != nil {
			return err
		}
	}
	return nil
}

func checkOneOf[T ~string](key string, value T, allowed []T) error {
	if !slices.Contains(allowed, value) {
		return fmt.Errorf("%s: %q is not one of %q", key, value, allowed)
	}
	return nil
}

func checkAbsolute(key string, paths ...string) error {
	for _, path := range paths {
		if !filepath.IsAbs(path) {
			return fmt.Errorf("%s: %q is not an absolute path", key, path)
		}
	}
	return nil
}

func checkAbsoluteIfSet(key, path string) error {
	if path == "" {
		return nil
	}
	return checkAbsolute(key, path)
}
