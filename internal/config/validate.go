package config

import (
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/gpuguard/gpuguard/internal/socket"
)

// validate checks every setting, and returns the error for the first invalid setting.
func (c Config) validate() error {
	_, defaultsErr := c.Checkpoint.Annotations()
	modes := []Mode{Enforce, Audit, Off}
	return firstError(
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
	)
}

func (m Metrics) validate() error {
	if m.Address != "" && !isListenAddress(m.Address) {
		return fmt.Errorf(`metrics.address: %q is not an address such as "127.0.0.1:9479" or ":9479"`, m.Address)
	}
	return nil
}

// isListenAddress reports whether address is "HOST:PORT", where HOST is empty, "localhost" or an IP address.
func isListenAddress(address string) bool {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return false
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return false
	}
	return host == "" || host == "localhost" || net.ParseIP(host) != nil
}

// firstError returns the first error that is not nil among the results of independent checks.
func firstError(errs ...error) error {
	for _, err := range errs {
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

// checkNotGateSocket rejects an endpoint that would make the gate forward calls to itself.
func checkNotGateSocket(key, endpoint string) error {
	if socket.IsGate(endpoint) {
		return fmt.Errorf("%s: %q is the gate's own socket", key, endpoint)
	}
	return nil
}
