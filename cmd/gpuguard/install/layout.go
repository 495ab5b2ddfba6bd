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
	eksKubeletDropInDir  = eksKubeletConfig + ".d"
)

// Hints are the operator's overrides for [FindNodeLayout]. Any field can be empty.
type Hints struct {
	Distribution Distribution
	// Offline means that containerd and kubelet may not be running yet.
	Offline bool

	ContainerdProgram string
	ContainerdConfig  string
	ContainerdSocket  string
	// KubeletConfig is kubelet's main config file, or its drop-in directory.
	KubeletConfig string
}

// NodeLayout locates the daemons and the files that the installer reads and edits.
type NodeLayout struct {
	Distribution Distribution
	// Offline means that containerd and kubelet may not be running yet.
	Offline    bool
	Containerd Containerd
	Kubelet    kubelet.Startup
	// KubeletRoot is kubelet's root directory, which has the PodResources socket.
	KubeletRoot string

	// Shim is the path of gpuguard's shim.
	Shim string
	// ConfigFile is the path of gpuguard's own config.
	ConfigFile string
	// RecordFile is the path of the install record.
	RecordFile string
	// SystemdDirs are the directories with logind's config, in order of falling precedence.
	SystemdDirs []string

	// ShimIDs has the sandbox or container ID of each gpuguard shim that is running.
	ShimIDs []string

	// containerdErr and kubeletErr say why a daemon could not be fully inspected. They are kept
	// for [NewPlan] to check, because they must not block an uninstall.
	containerdErr error
	kubeletErr    error
}

// Containerd describes the containerd that kubelet uses.
type Containerd struct {
	// Process is 0 if containerd is not running.
	Process procfs.Process
	// Program is the path of the binary. It is empty if containerd is not installed, or not unpacked yet.
	Program string
	// Config is the path of the main config file.
	Config string
	Socket string
}

// FindNodeLayout inspects the node. For a daemon that is not running, it assumes the distribution's default paths.
func FindNodeLayout(ctx context.Context, hints Hints) (NodeLayout, error) {
	self, err := os.Executable()
	if err != nil {
		return NodeLayout{}, err
	}
	layout := NodeLayout{
		Offline:     hints.Offline,
		Shim:        filepath.Join(filepath.Dir(self), paths.ShimBinary),
		ConfigFile:  paths.Config,
		RecordFile:  paths.InstallRecord,
		SystemdDirs: systemdDirs,
		ShimIDs:     containerd.RunningShimIDs(),
	}

	var foundKubelet kubelet.Kubelet
	if shouldInspectProcesses(ctx, hints) {
		foundKubelet, layout.kubeletErr = kubelet.Find(ctx)
		cfg, _ := config.NodeSource().Peek()
		address := cmp.Or(hints.ContainerdSocket, foundKubelet.Startup.RuntimeEndpoint, cfg.Containerd.Address)
		layout.Containerd, layout.containerdErr = findRunningContainerd(ctx, socket.Path(address))
	}
	layout.applyHintsAndDefaults(hints)

	if foundKubelet.Startup.Process == 0 {
		foundKubelet, layout.kubeletErr = layout.readKubeletFiles(hints.KubeletConfig)
	} else if hints.KubeletConfig != "" {
		return layout, errors.New("--kubelet-config is for a kubelet that does not run; " +
			"this kubelet is running, so its files are found automatically")
	}
	layout.Kubelet = foundKubelet.Startup
	layout.KubeletRoot = foundKubelet.NodeConfig.KubeletRoot
	return layout, nil
}

// shouldInspectProcesses reports whether the running daemons are the ones to configure.
//
// With --offline, that is assumed only if there is no other hint and systemd is running. In cloud-init,
// containerd is often running already. In a chroot, the running daemons belong to the build machine.
func shouldInspectProcesses(ctx context.Context, hints Hints) bool {
	if !hints.Offline {
		return true
	}
	noOtherHints := hints == Hints{Offline: true}
	return noOtherHints && isSystemdRunning(ctx)
}

// applyHintsAndDefaults sets the distribution, and completes containerd's paths. Hints override the
// paths of a running containerd, and the distribution's defaults fill in the paths that are still empty.
func (l *NodeLayout) applyHintsAndDefaults(hints Hints) {
	daemon := &l.Containerd
	daemon.Config = cmp.Or(hints.ContainerdConfig, daemon.Config)
	daemon.Program = cmp.Or(hints.ContainerdProgram, daemon.Program)

	l.Distribution = hints.Distribution
	if l.Distribution == "" {
		l.Distribution = detectDistribution(daemon.Config)
	}

	defaults := distributions[l.Distribution]
	daemon.Config = cmp.Or(daemon.Config, defaults.containerdConfig)
	daemon.Socket = cmp.Or(daemon.Socket, socket.Path(hints.ContainerdSocket), defaults.containerdSocket)
	if daemon.Program == "" {
		daemon.Program, _ = exec.LookPath(defaults.containerdProgram)
	}
}

// findRunningContainerd inspects the process that listens on a socket. It returns the zero value with
// any error, and also if no process listens there.
func findRunningContainerd(ctx context.Context, address string) (Containerd, error) {
	daemon, err := containerd.FindDaemon(ctx, address)
	if daemon.PID == 0 {
		return Containerd{}, nil
	}
	process := procfs.Process(daemon.PID)
	if err != nil || process.Name() != "containerd" {
		notContainerd := fmt.Errorf("%s is served by %q, and not by containerd; give --containerd-address",
			address, process.Name())
		return Containerd{}, errors.Join(notContainerd, err)
	}

	program, err := process.Executable()
	if err != nil {
		return Containerd{}, err
	}

	configPath := daemon.ConfigFile()
	if filepath.IsAbs(configPath) {
		configPath = resolveConfigPath(program, configPath)
	} else {
		workDir, err := process.WorkDir()
		if err != nil {
			return Containerd{}, err
		}
		configPath = filepath.Join(workDir, configPath)
	}
	return Containerd{Process: process, Program: program, Config: configPath, Socket: address}, nil
}

// readKubeletFiles reads the files that kubelet would start with, for a kubelet that is not running.
// hint is the value of --kubelet-config. If it is empty, the distribution's default files are read.
func (l NodeLayout) readKubeletFiles(hint string) (kubelet.Kubelet, error) {
	if hint != "" {
		info, err := os.Stat(hint)
		if err != nil {
			return kubelet.Kubelet{}, fmt.Errorf("--kubelet-config: %w", err)
		}
		if info.IsDir() {
			return kubelet.FromFiles("", hint)
		}
		return kubelet.FromFiles(hint, "")
	}

	switch distro := l.Distribution; {
	case distro.isRancher():
		return kubelet.FromK3sFile(distro.rancherConfigFile(), rancherDataDir(l.Containerd.Config))
	case distro == MicroK8s:
		argsFile := filepath.Join(filepath.Dir(l.Containerd.Config), "kubelet")
		// There is no process to read the environment from, so each variable expands to a placeholder path.
		return kubelet.FromArgsFile(argsFile, func(name string) string { return "/" + name })
	case distro == EKS && paths.Exists(eksKubeletDropInDir):
		return kubelet.FromFiles(eksKubeletConfig, eksKubeletDropInDir)
	case distro == Stock && paths.Exists(kubeadmKubeletConfig):
		return kubelet.FromFiles(kubeadmKubeletConfig, "")
	default:
		return kubelet.FromFiles("", "")
	}
}
