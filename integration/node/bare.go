package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The files of a bare node, as kubeadm would have them.
const (
	ContainerdConfigFile = "/etc/containerd/config.toml"
	BareKubeletConfig    = "/var/lib/kubelet/config.yaml"
	// KubeletFlagsFile can set EXTRA for kubelet's command line.
	KubeletFlagsFile = "/etc/default/kubelet"
	UnitDir          = "/etc/systemd/system"

	// setupDoneFile exists once the simulated GPUs, the network and the tools are there.
	setupDoneFile = workDir + "/furnished"
)

// The versions that a bare node has packages of.
const (
	Release     = "1.0.0"
	NextRelease = "1.1.0"
)

// Dist returns the output of "make package" for a version.
func Dist(version string) string { return filepath.Join(buildDir(), "dist-"+version) }

// Source returns a path in the checkout.
func Source(path string) string { return filepath.Join(sourceDir(), path) }

func buildPackages() error {
	for _, version := range []string{Release, NextRelease} {
		if err := runInCheckout("make", "package", "CROSS_ARCHES=", "VERSION="+version, "DIST="+Dist(version)); err != nil {
			return err
		}
	}
	return nil
}

// BareContainerdConfig returns the settings of a node that has no gpuguard.
func BareContainerdConfig() string {
	return "# The operator's own comment.\n" + fmt.Sprintf(containerdConfigTemplate, Image("pause"), filepath.Join(debianDir(), "usr/lib/cni"), Stock) +
		fmt.Sprintf(handlerTemplate, runtimePlugin, Stock, `runtime_type = "io.containerd.runc.v2"`, "runc", "", inVM())
}

func inVM() bool {
	_, err := os.Stat(exchangeDir + "/script")
	return err == nil
}

// bareUnits run containerd and kubelet as their own packages would.
func bareUnits() map[string]string {
	// A manager that is not PID 1 has a mount namespace of its own.
	service := func(command string) string {
		var text strings.Builder
		fmt.Fprintf(&text, "[Service]\nExecStart=nsenter --target 1 --mount %s\nKillMode=process\nDelegate=yes\nRestart=on-failure\nRestartSec=1\nTimeoutStartSec=infinity\n", command)
		for _, variable := range debianEnvironment() {
			fmt.Fprintf(&text, "Environment=%q\n", variable)
		}
		return text.String() + "[Install]\nWantedBy=multi-user.target\n"
	}
	kubelet := "kubelet --config=" + BareKubeletConfig + " --node-ip=" + nodeIP + " --housekeeping-interval=1m $EXTRA"
	if !inVM() {
		kubelet += " --kubeconfig=" + KubeletKubeconfig
	}
	return map[string]string{
		"furnished.service":  "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=sh -c 'until [ -e " + setupDoneFile + " ]; do sleep 1; done'\n",
		"containerd.service": "[Unit]\nWants=furnished.service\nAfter=furnished.service\n[Service]\nType=notify\n" + service("containerd"),
		"kubelet.service":    "[Unit]\nAfter=containerd.service\n[Service]\nEnvironmentFile=-" + KubeletFlagsFile + "\n" + service(kubelet),
	}
}

// startBare takes the place of the steps that start containerd, kubelet and gpuguard.
// After a reboot, systemd starts them from what the last boot left.
func (n *Node) startBare(ctx context.Context) error {
	if err := errors.Join(writeBaseSpec(ctx), os.MkdirAll(manifestDir, 0o755), WriteFile(setupDoneFile, ""), n.dialContainerd()); err != nil {
		return err
	}
	if inVM() && Reboots() > 0 {
		return n.AwaitKubelet(ctx)
	}
	settings := fmt.Sprintf(kubeletConfigTemplate, "", "cgroupfs", time.Second, time.Minute)
	if inVM() {
		settings = standaloneKubeletConfig("")
	} else if err := n.simulateSystemd(ctx); err != nil {
		return err
	}
	err := errors.Join(WriteFile(ContainerdConfigFile, BareContainerdConfig()), WriteFile(BareKubeletConfig, strings.Replace(settings, "imageServiceEndpoint: unix://\n", "", 1)))
	for name, text := range bareUnits() {
		err = errors.Join(err, WriteFile(UnitDir+"/"+name, text))
	}
	for _, command := range []string{"daemon-reload", "enable containerd kubelet", "start containerd kubelet"} {
		if err == nil {
			_, err = Run(ctx, strings.Fields("systemctl "+command)...)
		}
	}
	if err != nil {
		return err
	}
	return n.AwaitKubelet(ctx)
}

// simulateSystemd gives a node in namespaces a /usr that packages can be installed
// in, and a systemctl that reaches a manager of its own, with a real logind.
func (n *Node) simulateSystemd(ctx context.Context) error {
	systemctl, lookErr := exec.LookPath("systemctl")
	upper, work := workDir+"/usr/upper", workDir+"/usr/work"
	units, err := logindUnits()
	err = errors.Join(lookErr, err, os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755))
	if err == nil {
		err = mount("overlay", "/usr", "overlay", 0, "lowerdir=/usr,upperdir="+upper+",workdir="+work)
	}
	if err != nil {
		return err
	}
	const packagedUnits, wrapper = "/usr/lib/systemd/system", "/usr/local/sbin/systemctl"
	variables := managerVariables(UnitDir, packagedUnits)
	err = errors.Join(
		// None of the machine's own units and settings are to show.
		mkdirAndMount("tmpfs", UnitDir, "tmpfs", 0, ""), mkdirAndMount("tmpfs", packagedUnits, "tmpfs", 0, ""),
		os.RemoveAll("/etc/systemd/logind.conf.d"), os.RemoveAll("/usr/lib/systemd/logind.conf.d"), os.RemoveAll("/etc/systemd/logind.conf"), os.RemoveAll(KubeletFlagsFile),
		WriteFile(wrapper, "#!/bin/sh\nexec env"+shellWords(append(variables, systemctl, "--user")...)+" \"$@\"\n"), os.Chmod(wrapper, 0o755),
		os.Setenv("PATH", filepath.Dir(wrapper)+":"+os.Getenv("PATH")),
		// dpkg removes the directories that no other package has.
		WriteFile("/var/lib/dpkg/status", "Package: libc6\nStatus: install ok installed\nVersion: 2.34\nArchitecture: all\nMaintainer: none\nDescription: the machine's\n"),
		WriteFile("/var/lib/dpkg/info/libc6.list", strings.Join([]string{"/etc", "/usr", "/usr/bin", "/usr/lib", "/usr/lib/systemd", packagedUnits, "/usr/share", ""}, "\n")),
	)
	if err != nil {
		return err
	}
	if _, _, err := startManager(ctx, variables, units, "dbus.service", "systemd-logind.service"); err != nil {
		return err
	}
	if err := n.startControlPlane(ctx, true); err != nil {
		return err
	}
	// In place of the controller manager, which few tests need.
	_, err = n.API.ServiceAccounts(metav1.NamespaceDefault).Create(ctx, &corev1.ServiceAccount{
		ObjectMeta: metav1.ObjectMeta{Name: "default"}, AutomountServiceAccountToken: new(false),
	}, metav1.CreateOptions{})
	return err
}

// Tool returns a path in the tool cache, or skips the test outside CI.
func Tool(t *testing.T, pattern string) string {
	t.Helper()
	if found, _ := filepath.Glob(filepath.Join(cacheDir(), pattern)); len(found) > 0 {
		return found[0]
	}
	return requireTool(t, "", pattern)
}

// InDebian is [Run] for a program that needs the libraries of Debian's packages.
func InDebian(ctx context.Context, command ...string) (string, error) {
	return Run(ctx, append([]string{"env", "LD_LIBRARY_PATH=" + debianPath("usr/lib/*-linux-gnu", "lib/*-linux-gnu")}, command...)...)
}

// APIEnvironment tells a pod where the API server is, since no kube-proxy runs.
const APIEnvironment = `[{"name": "KUBERNETES_SERVICE_HOST", "value": "` + nodeIP + `"}, {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}]`

// RootCAFlag has the controller manager hand pods the API server's certificate.
const RootCAFlag = "--root-ca-file=" + workDir + "/pki/apiserver.crt"
