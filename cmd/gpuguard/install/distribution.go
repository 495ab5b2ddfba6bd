package install

import (
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// Distribution is a Kubernetes distribution. It determines where containerd's and kubelet's config
// files are, and which program writes them.
type Distribution string

// The supported distributions. Stock is upstream containerd and kubelet, as kubeadm uses them.
// All other distributions generate containerd's config file again at each start or boot.
const (
	Stock    Distribution = "stock"
	K3s      Distribution = "k3s"
	RKE2     Distribution = "rke2"
	K0s      Distribution = "k0s"
	MicroK8s Distribution = "microk8s"
	EKS      Distribution = "eks"
)

const (
	defaultSocket = "/run/containerd/containerd.sock"
	// rancherContainerdConfig is the path of containerd's config within the data directory of k3s or RKE2.
	rancherContainerdConfig = "/agent/etc/containerd/config.toml"
)

// distributionPaths are the default paths of a distribution.
type distributionPaths struct {
	// markerProgram is a program that exists only where the distribution is installed.
	markerProgram string

	containerdProgram string
	containerdConfig  string
	containerdSocket  string
}

var distributions = map[Distribution]distributionPaths{
	Stock: {
		containerdProgram: "containerd",
		containerdConfig:  containerd.DefaultConfigFile,
		containerdSocket:  defaultSocket,
	},
	EKS: {
		markerProgram:     "nodeadm",
		containerdProgram: "containerd",
		containerdConfig:  containerd.DefaultConfigFile,
		containerdSocket:  defaultSocket,
	},
	K3s: {
		markerProgram:     "k3s",
		containerdProgram: "/var/lib/rancher/k3s/data/current/bin/containerd",
		containerdConfig:  "/var/lib/rancher/k3s" + rancherContainerdConfig,
		containerdSocket:  kubelet.K3sSocket,
	},
	RKE2: {
		markerProgram:     "rke2",
		containerdProgram: "/var/lib/rancher/rke2/bin/containerd",
		containerdConfig:  "/var/lib/rancher/rke2" + rancherContainerdConfig,
		containerdSocket:  kubelet.K3sSocket,
	},
	K0s: {
		markerProgram:     "k0s",
		containerdProgram: "/var/lib/k0s/bin/containerd",
		containerdConfig:  "/etc/k0s/containerd.toml",
		containerdSocket:  "/run/k0s/containerd.sock",
	},
	MicroK8s: {
		markerProgram:     "/snap/bin/microk8s",
		containerdProgram: "/snap/microk8s/current/bin/containerd",
		containerdConfig:  "/var/snap/microk8s/current/args/containerd.toml",
		containerdSocket:  "/var/snap/microk8s/common/run/containerd.sock",
	},
}

// ParseDistribution returns the distribution with the given name, in any letter case.
// An empty name is valid, and gives an empty Distribution.
func ParseDistribution(name string) (Distribution, error) {
	distro := Distribution(strings.ToLower(name))
	if _, known := distributions[distro]; !known && distro != "" {
		return "", fmt.Errorf("%q is not one of %q", name, slices.Sorted(maps.Keys(distributions)))
	}
	return distro, nil
}

// detectDistribution identifies the distribution by the path of containerd's main config file.
// If that path is empty, it looks at which programs are installed.
func detectDistribution(configPath string) Distribution {
	switch {
	case strings.HasSuffix(configPath, rancherContainerdConfig) && strings.Contains(configPath, "rke2"):
		return RKE2
	case strings.HasSuffix(configPath, rancherContainerdConfig):
		return K3s
	case strings.HasSuffix(configPath, "/k0s/containerd.toml"):
		return K0s
	case strings.Contains(configPath, "/microk8s/"):
		return MicroK8s
	}

	// EKS uses containerd's default path, so only its program identifies it.
	candidates := []Distribution{EKS}
	if configPath == "" {
		candidates = append(candidates, RKE2, K3s, K0s, MicroK8s)
	}
	for _, distro := range candidates {
		if _, err := exec.LookPath(distributions[distro].markerProgram); err == nil {
			return distro
		}
	}
	return Stock
}

var (
	// rancherProgramPattern matches a program that k3s or RKE2 has unpacked, and captures the data directory.
	rancherProgramPattern = regexp.MustCompile(`^(.+)/data/[^/]+/bin/[^/]+$`)
	snapRevisionPattern   = regexp.MustCompile(`^/var/snap/microk8s/x?\d+/`)
)

// resolveConfigPath corrects the config path that was read from a running containerd's command line.
// k3s hides that command line, so the path appears to be the default. With MicroK8s, the path contains
// a snap revision, which changes with each upgrade.
func resolveConfigPath(program, configPath string) string {
	match := rancherProgramPattern.FindStringSubmatch(program)
	if match != nil && configPath == containerd.DefaultConfigFile {
		rancherPath := match[1] + rancherContainerdConfig
		if paths.Exists(rancherPath) {
			return rancherPath
		}
	}
	return withCurrentSnapRevision(configPath)
}

// withCurrentSnapRevision replaces the revision in a MicroK8s path with the "current" symlink.
func withCurrentSnapRevision(path string) string {
	return snapRevisionPattern.ReplaceAllString(path, "/var/snap/microk8s/current/")
}

// rancherDataDir returns the data directory of k3s or RKE2, given the path of its containerd config.
func rancherDataDir(containerdConfig string) string {
	return strings.TrimSuffix(containerdConfig, rancherContainerdConfig)
}

// isRancher reports whether the distribution is k3s or RKE2, which have the same file layout.
func (d Distribution) isRancher() bool {
	return d == K3s || d == RKE2
}

// rancherConfigFile returns the default path of k3s's or RKE2's own config file.
func (d Distribution) rancherConfigFile() string {
	return filepath.Join("/etc/rancher", string(d), "config.yaml")
}
