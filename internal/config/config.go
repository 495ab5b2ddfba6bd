// Package config parses the operator's config file and the gpuguard.io/ annotations of workloads.
package config

import (
	"cmp"
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Mode is the operating mode of a feature: Fence, Reserve or Checkpoint.
type Mode string

const (
	// Enforce enables the feature.
	Enforce Mode = "enforce"
	// Audit reports what the feature would do, and changes nothing.
	Audit Mode = "audit"
	// Off disables the feature.
	Off Mode = "off"
)

// Config is the content of the config file. docs/reference.md describes each setting.
type Config struct {
	Log        Log        `toml:"log"        json:"log"`
	Containerd Containerd `toml:"containerd" json:"containerd"`
	Kubelet    Kubelet    `toml:"kubelet"    json:"kubelet"`
	Fence      Fence      `toml:"fence"      json:"fence"`
	Reserve    Reserve    `toml:"reserve"    json:"reserve"`
	Checkpoint Checkpoint `toml:"checkpoint" json:"checkpoint"`
	Notices    Notices    `toml:"notices"    json:"notices"`
	Metrics    Metrics    `toml:"metrics"    json:"metrics"`
}

// Metrics configures the agent's Prometheus endpoint.
type Metrics struct {
	// Address is the address to listen on. An empty address disables the endpoint.
	Address string `toml:"address" json:"address"`
}

// Log configures the logs of the agent and the gate. The shim uses containerd's log level.
type Log struct {
	Level  string `toml:"level"  json:"level"`
	Format string `toml:"format" json:"format"`
}

// Containerd locates containerd's socket and its registry config.
type Containerd struct {
	Address            string `toml:"address"              json:"address"`
	RegistryConfigPath string `toml:"registry_config_path" json:"registry_config_path"`
}

// Kubelet overrides values that gpuguard otherwise reads from the running kubelet.
type Kubelet struct {
	RootDir    string `toml:"root_dir"   json:"root_dir"`
	Kubeconfig string `toml:"kubeconfig" json:"kubeconfig"`
	NodeName   string `toml:"node_name"  json:"node_name"`
}

// LoadRootDir returns kubelet's root directory. If kubelet.root_dir is not set, the
// directory comes from the node config that the agent publishes.
func (k Kubelet) LoadRootDir() string {
	return cmp.Or(k.RootDir, eviction.LoadNodeConfig(paths.NodeConfig).KubeletRoot)
}

// Fence configures the GPU fence.
type Fence struct {
	Mode             Mode     `toml:"mode"              json:"mode"`
	ExemptNamespaces []string `toml:"exempt_namespaces" json:"exempt_namespaces"`
	CDISpecDirs      []string `toml:"cdi_spec_dirs"     json:"cdi_spec_dirs"`
	// DriverRoots are the directories in which the agent looks for the NVIDIA driver, in order.
	DriverRoots []string `toml:"driver_roots" json:"driver_roots"`
}

// Checkpoint configures how the shim signals and stops containers.
type Checkpoint struct {
	Mode          Mode           `toml:"mode"            json:"mode"`
	MaxHold       units.Duration `toml:"max_hold"        json:"max_hold"`
	MaxHoldMemory units.Duration `toml:"max_hold_memory" json:"max_hold_memory"`
	// Defaults has the values of the checkpoint annotations for workloads that do not set them.
	// It maps annotation names, without their prefix, to strings or numbers.
	Defaults map[string]any `toml:"defaults,omitempty" json:"defaults,omitempty"`
}

// Default returns the config that applies when there is no config file.
func Default() Config {
	return Config{
		Log:        Log{Level: "info", Format: "text"},
		Containerd: Containerd{Address: "/run/containerd/containerd.sock"},
		Fence: Fence{
			Mode:             Enforce,
			ExemptNamespaces: []string{},
			CDISpecDirs:      []string{"/etc/cdi", "/var/run/cdi"},
			// The driver can be installed by a driver container, on the host, or by GKE.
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

// Annotations returns the values that apply to a workload with no annotations:
// [DefaultAnnotations], overridden by checkpoint.defaults.
func (c Checkpoint) Annotations() (Annotations, error) {
	defaults := DefaultAnnotations()
	for name, value := range c.Defaults {
		if name == "gpus" || name == "nested" {
			return defaults, fmt.Errorf("checkpoint.defaults: %s is not a checkpoint annotation", name)
		}
		if err := defaults.Apply(name, fmt.Sprint(value)); err != nil {
			return defaults, fmt.Errorf("checkpoint.defaults: %q: %w", name, err)
		}
	}
	return defaults, nil
}
