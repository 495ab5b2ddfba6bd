// Package install registers gpuguard with containerd, kubelet and logind, and takes it out again.
//
// Both directions are one plan: every edit of an earlier run is undone on a
// draft of the files, what is wanted now is added, and the difference is written.
package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/procfs"
	"github.com/gpuguard/gpuguard/internal/socket"
)

const (
	kubeadmKubeletConfig = "/var/lib/kubelet/config.yaml"
	eksKubeletConfig     = "/etc/kubernetes/kubelet/config.json"
)

// Hints are the operator's word on where things are. Any can be empty.
type Hints struct {
	Distribution Distribution
	// Offline takes it that the daemons may not run yet.
	Offline bool

	ContainerdProgram, ContainerdConfig, ContainerdSocket string
	// KubeletConfig is a main file or a directory of drop-ins.
	KubeletConfig string
}

// NodeLayout is where a node has what the installer reads and edits.
type NodeLayout struct {
	Distribution Distribution
	Offline      bool
	Containerd   Containerd
	Kubelet      kubelet.Startup
	KubeletRoot  string

	Shim, ConfigFile, RecordFile string
	// SystemdDirs have logind's settings, the strongest first.
	SystemdDirs []string

	// ShimIDs has the IDs that running shims were started for.
	ShimIDs []string

	// These say why a daemon is not wholly known, which does not stand in the way of a removal.
	containerdErr, kubeletErr error
}

// Containerd is the daemon that kubelet uses.
type Containerd struct {
	// Process is 0 for one that does not run.
	Process procfs.Process
	// Program is empty where it is not installed, or not yet unpacked.
	Program, Config, Socket string
}

// FindNodeLayout looks at the node. What does not run is taken to be where its distribution keeps it.
func FindNodeLayout(ctx context.Context, hints Hints) (NodeLayout, error) {
	self, err := os.Executable()
	if err != nil {
		return NodeLayout{}, err
	}
	s := NodeLayout{
		Offline: hints.Offline, Shim: filepath.Join(filepath.Dir(self), paths.ShimBinary), ConfigFile: paths.Config, RecordFile: paths.InstallRecord,
		SystemdDirs: systemdDirs, ShimIDs: containerd.RunningShimIDs(),
	}
	var running kubelet.Kubelet
	// In cloud-init, containerd often runs already. In a chroot, what runs is the build machine's.
	if !hints.Offline || hints == (Hints{Offline: true}) && isSystemdRunning(ctx) {
		running, s.kubeletErr = kubelet.Find(ctx)
		settings, _ := config.NodeSource().Peek()
		address := socket.Path(cmp.Or(hints.ContainerdSocket, running.Startup.RuntimeEndpoint, settings.Containerd.Address))
		if s.Containerd, s.containerdErr = findContainerd(ctx, address); s.containerdErr != nil {
			s.Containerd = Containerd{}
		}
	}
	found := &s.Containerd
	found.Config, found.Program = cmp.Or(hints.ContainerdConfig, found.Config), cmp.Or(hints.ContainerdProgram, found.Program)
	s.Distribution = cmp.Or(hints.Distribution, detectDistribution(found.Config))
	usual := distributions[s.Distribution]
	found.Config = cmp.Or(found.Config, usual.config)
	found.Socket = cmp.Or(found.Socket, socket.Path(hints.ContainerdSocket), usual.socket)
	if found.Program == "" {
		found.Program, _ = exec.LookPath(usual.program)
	}
	if running.Startup.Process == 0 {
		running, s.kubeletErr = s.readKubeletFiles(hints.KubeletConfig)
	} else if hints.KubeletConfig != "" {
		return s, errors.New("--kubelet-config is for a kubelet that does not run; this one names its own files")
	}
	s.Kubelet, s.KubeletRoot = running.Startup, running.NodeConfig.KubeletRoot
	return s, nil
}

// findContainerd returns the zero value if nothing serves the socket.
func findContainerd(ctx context.Context, address string) (Containerd, error) {
	daemon, err := containerd.FindDaemon(ctx, address)
	if daemon.PID == 0 {
		return Containerd{}, nil
	}
	c := Containerd{Process: procfs.Process(daemon.PID), Config: daemon.ConfigFile(), Socket: address}
	if err != nil || c.Process.Name() != "containerd" {
		return c, errors.Join(fmt.Errorf("%s is served by %q, and not by containerd; give --containerd-address", address, c.Process.Name()), err)
	}
	if c.Program, err = c.Process.Executable(); err != nil {
		return c, err
	}
	if !filepath.IsAbs(c.Config) {
		dir, err := c.Process.WorkDir()
		c.Config = filepath.Join(dir, c.Config)
		return c, err
	}
	c.Config = resolveConfigPath(c.Program, c.Config)
	return c, nil
}

// readKubeletFiles reads the files that a kubelet would start with.
func (s NodeLayout) readKubeletFiles(named string) (kubelet.Kubelet, error) {
	if named != "" {
		info, err := os.Stat(named)
		switch {
		case err != nil:
			return kubelet.Kubelet{}, fmt.Errorf("--kubelet-config: %w", err)
		case info.IsDir():
			return kubelet.FromFiles("", named)
		default:
			return kubelet.FromFiles(named, "")
		}
	}
	switch s.Distribution {
	case K3s, RKE2:
		return kubelet.FromK3sFile(s.Distribution.rancherConfig(), rancherDataDir(s.Containerd.Config))
	case MicroK8s:
		return kubelet.FromArgsFile(filepath.Join(filepath.Dir(s.Containerd.Config), "kubelet"), func(name string) string { return "/" + name })
	case EKS:
		if paths.Exists(eksKubeletConfig + ".d") {
			return kubelet.FromFiles(eksKubeletConfig, eksKubeletConfig+".d")
		}
	case Stock:
		if paths.Exists(kubeadmKubeletConfig) {
			return kubelet.FromFiles(kubeadmKubeletConfig, "")
		}
	default:
	}
	return kubelet.FromFiles("", "")
}
