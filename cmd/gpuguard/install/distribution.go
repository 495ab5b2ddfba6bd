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

// Distribution is a way to keep containerd's and kubelet's settings.
type Distribution string

// All but Stock make containerd's file anew at each start or boot.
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
	// rancherConfig is containerd's file within the data directory of k3s or RKE2.
	rancherConfig = "/agent/etc/containerd/config.toml"
)

// distributions has where each keeps its containerd, and a program that shows it to be installed.
var distributions = map[Distribution]struct{ sign, program, config, socket string }{
	Stock:    {"", "containerd", containerd.DefaultConfigFile, defaultSocket},
	EKS:      {"nodeadm", "containerd", containerd.DefaultConfigFile, defaultSocket},
	K3s:      {"k3s", "/var/lib/rancher/k3s/data/current/bin/containerd", "/var/lib/rancher/k3s" + rancherConfig, kubelet.K3sSocket},
	RKE2:     {"rke2", "/var/lib/rancher/rke2/bin/containerd", "/var/lib/rancher/rke2" + rancherConfig, kubelet.K3sSocket},
	K0s:      {"k0s", "/var/lib/k0s/bin/containerd", "/etc/k0s/containerd.toml", "/run/k0s/containerd.sock"},
	MicroK8s: {"/snap/bin/microk8s", "/snap/microk8s/current/bin/containerd", "/var/snap/microk8s/current/args/containerd.toml", "/var/snap/microk8s/common/run/containerd.sock"},
}

// ParseDistribution takes an empty name for none.
func ParseDistribution(name string) (Distribution, error) {
	d := Distribution(strings.ToLower(name))
	if _, known := distributions[d]; !known && d != "" {
		return "", fmt.Errorf("%q is not one of %q", name, slices.Sorted(maps.Keys(distributions)))
	}
	return d, nil
}

// detectDistribution goes by containerd's main file or, where that is not known, by what is installed.
func detectDistribution(config string) Distribution {
	switch {
	case strings.HasSuffix(config, rancherConfig) && strings.Contains(config, "rke2"):
		return RKE2
	case strings.HasSuffix(config, rancherConfig):
		return K3s
	case strings.HasSuffix(config, "/k0s/containerd.toml"):
		return K0s
	case strings.Contains(config, "/microk8s/"):
		return MicroK8s
	}
	candidates := []Distribution{EKS}
	if config == "" {
		candidates = append(candidates, RKE2, K3s, K0s, MicroK8s)
	}
	for _, d := range candidates {
		if _, err := exec.LookPath(distributions[d].sign); err == nil {
			return d
		}
	}
	return Stock
}

var (
	rancherProgram = regexp.MustCompile(`^(.+)/data/[^/]+/bin/[^/]+$`)
	snapRevision   = regexp.MustCompile(`^/var/snap/microk8s/x?\d+/`)
)

// resolveConfigPath corrects the file that a running containerd's command line gives:
// k3s hides that line, and a snap's revision changes with each upgrade.
func resolveConfigPath(program, config string) string {
	if data := rancherProgram.FindStringSubmatch(program); data != nil && config == containerd.DefaultConfigFile && paths.Exists(data[1]+rancherConfig) {
		return data[1] + rancherConfig
	}
	return withCurrentSnapRevision(config)
}

func withCurrentSnapRevision(path string) string {
	return snapRevision.ReplaceAllString(path, "/var/snap/microk8s/current/")
}

func rancherDataDir(config string) string { return strings.TrimSuffix(config, rancherConfig) }

func (d Distribution) isRancher() bool { return d == K3s || d == RKE2 }

func (d Distribution) rancherConfig() string {
	return filepath.Join("/etc/rancher", string(d), "config.yaml")
}
