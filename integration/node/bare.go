package node

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A bare node is a node on which gpuguard is not installed yet; see [Options].
// Its files are at the paths that kubeadm uses.
const (
	// ContainerdConfigFile is containerd's config file, on every kind of node.
	ContainerdConfigFile = "/etc/containerd/config.toml"
	// BareKubeletConfig is kubelet's config file on a bare node.
	BareKubeletConfig = "/var/lib/kubelet/config.yaml"
	// KubeletFlagsFile is the environment file of kubelet's unit. Its variable EXTRA is added to kubelet's command line.
	KubeletFlagsFile = "/etc/default/kubelet"
	// UnitDir holds the systemd units of containerd and kubelet.
	UnitDir = "/etc/systemd/system"
)

const (
	// setupDoneFile is created when the network, the simulated GPUs and the registry are ready.
	// containerd's unit waits for it, because after a reboot systemd starts that unit before the node is set up.
	setupDoneFile = workDir + "/node-setup"

	// packagedUnitDir is where packages install their systemd units.
	packagedUnitDir = "/usr/lib/systemd/system"
)

// The versions of gpuguard for which packages are built before a bare node starts.
const (
	Release     = "1.0.0"
	NextRelease = "1.1.0"
)

// Dist returns the directory that holds the output of "make package" for a version.
func Dist(version string) string { return filepath.Join(buildDir(), "dist-"+version) }

func buildPackages() error {
	for _, version := range []string{Release, NextRelease} {
		err := runInCheckout("make", "package", "CROSS_ARCHES=", "VERSION="+version, "DIST="+Dist(version))
		if err != nil {
			return err
		}
	}
	return nil
}

// BareContainerdConfig returns containerd's config for a node without gpuguard.
func BareContainerdConfig() string {
	const comment = "# The operator's own comment.\n"
	systemdCgroup := inVM()
	base := fmt.Sprintf(containerdConfigTemplate, Image("pause"), cniBinDir(), Stock)
	handler := fmt.Sprintf(handlerTemplate, runtimePlugin, Stock, runcShimConfig, "runc", "", systemdCgroup)
	return comment + base + handler
}

// bareUnits returns, by name, systemd units that run containerd and kubelet as their upstream packages do.
func bareUnits() map[string]string {
	kubelet := "kubelet --config=" + BareKubeletConfig + " --node-ip=" + nodeIP + " --housekeeping-interval=1m $EXTRA"
	if !inVM() {
		kubelet += " --kubeconfig=" + KubeletKubeconfig
	}
	return map[string]string{
		"node-setup.service": "[Service]\nType=oneshot\nRemainAfterExit=yes\n" +
			"ExecStart=sh -c 'until [ -e " + setupDoneFile + " ]; do sleep 1; done'\n",
		"containerd.service": "[Unit]\nWants=node-setup.service\nAfter=node-setup.service\n" +
			"[Service]\nType=notify\n" + serviceSections("containerd"),
		"kubelet.service": "[Unit]\nAfter=containerd.service\n" +
			"[Service]\nEnvironmentFile=-" + KubeletFlagsFile + "\n" + serviceSections(kubelet),
	}
}

// serviceSections returns the [Service] and [Install] sections of a unit that runs command. The command enters
// the mount namespace of PID 1, because a systemd that is not PID 1 runs in a separate mount namespace.
func serviceSections(command string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "[Service]\nExecStart=nsenter --target 1 --mount %s\n", command)
	text.WriteString("KillMode=process\nDelegate=yes\nRestart=on-failure\nRestartSec=1\nTimeoutStartSec=infinity\n")
	for _, variable := range debianEnvironment() {
		fmt.Fprintf(&text, "Environment=%q\n", variable)
	}
	text.WriteString("[Install]\nWantedBy=multi-user.target\n")
	return text.String()
}

// startBare has systemd start containerd and kubelet. On a bare node it replaces [Node.gpuguardSteps].
func (n *Node) startBare(ctx context.Context) error {
	if err := writeBaseSpec(ctx); err != nil {
		return err
	}
	if err := os.MkdirAll(manifestDir, 0o755); err != nil {
		return err
	}
	if err := WriteFile(setupDoneFile, ""); err != nil {
		return err
	}
	if err := n.dialContainerd(); err != nil {
		return err
	}
	if inVM() && Reboots() > 0 {
		// systemd starts both daemons from the units and config files of the previous boot.
		return n.WaitKubelet(ctx)
	}

	if !inVM() {
		if err := n.simulateSystemd(ctx); err != nil {
			return err
		}
	}
	if err := writeBareFiles(); err != nil {
		return err
	}
	for _, command := range []string{"daemon-reload", "enable containerd kubelet", "start containerd kubelet"} {
		if _, err := Run(ctx, strings.Fields("systemctl "+command)...); err != nil {
			return err
		}
	}
	return n.WaitKubelet(ctx)
}

// writeBareFiles writes the config files and systemd units of containerd and kubelet.
func writeBareFiles() error {
	if err := WriteFile(ContainerdConfigFile, BareContainerdConfig()); err != nil {
		return err
	}
	if err := WriteFile(BareKubeletConfig, bareKubeletConfig()); err != nil {
		return err
	}
	for name, text := range bareUnits() {
		if err := WriteFile(UnitDir+"/"+name, text); err != nil {
			return err
		}
	}
	return nil
}

// bareKubeletConfig returns a kubelet config that does not set imageServiceEndpoint.
func bareKubeletConfig() string {
	config := fmt.Sprintf(kubeletConfigTemplate, "", "cgroupfs", time.Second, time.Minute)
	if inVM() {
		config = standaloneKubeletConfig("")
	}
	return strings.Replace(config, "imageServiceEndpoint: unix://\n", "", 1)
}

// simulateSystemd makes a node that runs in namespaces look like a machine that systemd booted. The node gets a
// writable /usr for packages, its own systemd with a real logind, and a systemctl that talks to that systemd.
// It also starts the control plane.
func (n *Node) simulateSystemd(ctx context.Context) error {
	systemctl, err := exec.LookPath("systemctl")
	if err != nil {
		return err
	}
	units, err := logindUnits()
	if err != nil {
		return err
	}
	if err := mountOverlay("/usr"); err != nil {
		return err
	}

	variables := managerVariables(UnitDir, packagedUnitDir)
	if err := hideHostSystemdConfig(); err != nil {
		return err
	}
	if err := installSystemctlWrapper(systemctl, variables); err != nil {
		return err
	}
	if err := writeDpkgDatabase(); err != nil {
		return err
	}
	if _, _, err := startManager(ctx, variables, units, "dbus.service", "systemd-logind.service"); err != nil {
		return err
	}

	if err := n.startControlPlane(ctx, true); err != nil {
		return err
	}
	// kube-controller-manager normally creates this account, but few tests run it.
	account := &corev1.ServiceAccount{
		ObjectMeta:                   metav1.ObjectMeta{Name: "default"},
		AutomountServiceAccountToken: new(false),
	}
	_, err = n.API.ServiceAccounts(metav1.NamespaceDefault).Create(ctx, account, metav1.CreateOptions{})
	return err
}

// hideHostSystemdConfig hides the host's units, logind config and kubelet flags from the node.
// /etc and /usr must be overlays already, so that the host's files are not removed.
func hideHostSystemdConfig() error {
	for _, dir := range []string{UnitDir, packagedUnitDir} {
		if err := mkdirAndMount("tmpfs", dir, "tmpfs", 0, ""); err != nil {
			return err
		}
	}
	return removeAll(
		"/etc/systemd/logind.conf.d",
		"/usr/lib/systemd/logind.conf.d",
		"/etc/systemd/logind.conf",
		KubeletFlagsFile,
	)
}

// installSystemctlWrapper puts a script named systemctl first on the PATH. The script runs the real systemctl with
// the environment variables that select the node's systemd.
func installSystemctlWrapper(systemctl string, variables []string) error {
	const wrapper = "/usr/local/sbin/systemctl"
	script := "#!/bin/sh\nexec env" + shellWords(variables...) + shellWords(systemctl, "--user") + " \"$@\"\n"
	if err := WriteFile(wrapper, script); err != nil {
		return err
	}
	if err := os.Chmod(wrapper, 0o755); err != nil {
		return err
	}
	return os.Setenv("PATH", filepath.Dir(wrapper)+":"+os.Getenv("PATH"))
}

// writeDpkgDatabase records one installed package that owns the system directories. When dpkg removes a package,
// it also removes the directories that no other package owns.
func writeDpkgDatabase() error {
	const status = "Package: libc6\nStatus: install ok installed\nVersion: 2.34\nArchitecture: all\n" +
		"Maintainer: none\nDescription: the machine's\n"
	if err := WriteFile("/var/lib/dpkg/status", status); err != nil {
		return err
	}
	dirs := []string{"/etc", "/usr", "/usr/bin", "/usr/lib", "/usr/lib/systemd", packagedUnitDir, "/usr/share"}
	return WriteFile("/var/lib/dpkg/info/libc6.list", strings.Join(dirs, "\n")+"\n")
}
