package doctor

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/internal/version"
)

func (n *nodeState) checkContainerd(context.Context) Finding {
	address := n.config.Containerd.Address
	kubeletSocket := socket.Path(n.kubelet.Startup.RuntimeEndpoint)
	if kubeletSocket != "" && kubeletSocket != socket.Path(address) {
		return newFinding(Fail, "kubelet uses %s, but containerd.address is %s", kubeletSocket, address).
			withFix("%s, which sets containerd.address", reinstallAdvice)
	}
	if n.handlersErr != nil {
		return newFinding(Fail, "CRI does not answer at %s: %v", address, n.handlersErr).
			withFix("start containerd with its CRI plugin, or set containerd.address")
	}
	return newFinding(OK, "CRI answers at %s", address)
}

// handler returns gpuguard's runtime handler from containerd's config.
func (n *nodeState) handler() (handler containerd.Handler, registered bool) {
	handler, registered = n.handlers.ByName[containerd.HandlerName]
	return handler, registered
}

func (n *nodeState) checkHandler(ctx context.Context) Finding {
	handler, registered := n.handler()
	switch {
	case n.handlersErr != nil:
		return newFinding(Skip, "containerd does not answer")
	case !registered:
		return newFinding(Fail, "containerd has no handler %q", containerd.HandlerName).withFix("%s", reinstallAdvice)
	case !handler.IsGuarded():
		program := cmp.Or(handler.Path, "containerd's runc shim")
		return newFinding(Fail, "the handler runs %s, so its pods are not guarded", program).
			withFix("set the handler's runtime_path to the path of %s, and restart containerd", paths.ShimBinary)
	}

	shimPath, versionOutput, err := queryShimVersion(ctx, handler)
	switch {
	case err != nil:
		return newFinding(Fail, "the shim cannot run: %v", err).
			withFix("install the package again, before containerd restarts and discards the pods")
	case !isGPUGuardShim(shimPath):
		return newFinding(Fail, "%s is another program under the shim's name", shimPath).
			withFix("install the package again")
	case !strings.Contains(versionOutput, " "+version.Version+"\n"):
		return newFinding(Warn, "the version of %s differs from this program's version, %s", shimPath, version.Version).
			withFix("remove the other copy of gpuguard, and %s", reinstallAdvice)
	}
	return newFinding(OK, "%q runs %s", containerd.HandlerName, shimPath)
}

// queryShimVersion finds the handler's shim binary and runs it with -v. It returns an error
// if the hook binary is not in the same directory as the shim.
func queryShimVersion(ctx context.Context, handler containerd.Handler) (shimPath, versionOutput string, err error) {
	shimPath, err = exec.LookPath(cmp.Or(handler.Path, paths.ShimBinary))
	if err != nil {
		return "", "", err
	}
	if _, err := exec.LookPath(filepath.Join(filepath.Dir(shimPath), paths.HookBinary)); err != nil {
		return "", "", err
	}
	output, err := exec.CommandContext(ctx, shimPath, "-v").Output()
	return shimPath, string(output), err
}

// isGPUGuardShim reports whether the binary was built from gpuguard's shim package. It reads the Go
// build information, because a renamed copy of containerd's runc shim responds in the same way.
func isGPUGuardShim(shimPath string) bool {
	info, err := buildinfo.ReadFile(shimPath)
	return err == nil && path.Base(info.Path) == paths.ShimBinary
}

func (n *nodeState) checkAnnotations(context.Context) Finding {
	handler, registered := n.handler()
	if !registered {
		return newFinding(Skip, "there is no handler")
	}
	if missing := handler.MissingAnnotationConfig(); len(missing) > 0 {
		return newFinding(Fail, "the handler does not pass annotations to the shim, so checkpoints or grace periods are lost").
			withFix("give it %s, and restart containerd", strings.Join(missing, " and "))
	}
	return newFinding(OK, "pod and container annotations reach the shim")
}

func (n *nodeState) checkCgroups(context.Context) Finding {
	root := cgroup.DeviceRoot()
	cgroupVersion := "v2"
	if !root.Unified {
		cgroupVersion = "v1"
	}
	if _, err := os.Stat(filepath.Join(root.Path, "cgroup.procs")); err != nil {
		return newFinding(Fail, "cgroup %s has no device controller: %v", cgroupVersion, err).
			withFix("boot with cgroup v2, or mount the devices hierarchy of cgroup v1")
	}

	handler, registered := n.handler()
	if !registered {
		return newFinding(OK, "cgroup %s", cgroupVersion)
	}
	nodeUsesSystemd := n.usesSystemdCgroupDriver(root)
	nodeDriver := cgroupDriverName(nodeUsesSystemd)
	handlerDriver := cgroupDriverName(handler.SystemdCgroup())
	if handlerDriver != nodeDriver {
		return newFinding(Fail, "the node uses the %s cgroup driver, but the handler uses %s", nodeDriver, handlerDriver).
			withFix("set SystemdCgroup = %t in the handler's options, and restart containerd", nodeUsesSystemd)
	}
	return newFinding(OK, "cgroup %s, with the %s driver in kubelet and in the handler", cgroupVersion, nodeDriver)
}

// usesSystemdCgroupDriver reports whether kubelet uses the systemd cgroup driver, which the name of
// kubelet's top-level cgroup shows. Both names exist if an earlier kubelet used the other driver.
// If both exist, or neither, the result is the driver of containerd's default handler.
func (n *nodeState) usesSystemdCgroupDriver(root cgroup.Group) bool {
	hasSystemdCgroup := exists(filepath.Join(root.Path, "kubepods.slice"))
	hasCgroupfsCgroup := exists(filepath.Join(root.Path, "kubepods"))
	if hasSystemdCgroup != hasCgroupfsCgroup {
		return hasSystemdCgroup
	}
	return n.handlers.ByName[n.handlers.Default].SystemdCgroup()
}

func cgroupDriverName(systemd bool) string {
	if systemd {
		return "systemd"
	}
	return "cgroupfs"
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
