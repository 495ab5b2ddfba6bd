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

func (p *nodeState) checkContainerd(context.Context) Finding {
	own := p.config.Containerd.Address
	if kubelets := socket.Path(p.kubelet.Startup.RuntimeEndpoint); kubelets != "" && kubelets != socket.Path(own) {
		return newFinding(Fail, "kubelet uses %s, but containerd.address is %s", kubelets, own).withFix("%s, which sets it", reinstallAdvice)
	}
	if p.handlersErr != nil {
		return newFinding(Fail, "CRI does not answer at %s: %v", own, p.handlersErr).withFix("start containerd with its CRI plugin, or set containerd.address")
	}
	return newFinding(OK, "CRI answers at %s", own)
}

func (p *nodeState) handler() (h containerd.Handler, registered bool) {
	h, registered = p.handlers.ByName[containerd.HandlerName]
	return h, registered
}

func (p *nodeState) checkHandler(ctx context.Context) Finding {
	h, registered := p.handler()
	switch {
	case p.handlersErr != nil:
		return newFinding(Skip, "containerd does not answer")
	case !registered:
		return newFinding(Fail, "containerd has no handler %q", containerd.HandlerName).withFix("%s", reinstallAdvice)
	case !h.IsGuarded():
		return newFinding(Fail, "the handler runs %s, so its pods are not guarded", cmp.Or(h.Path, "the stock shim")).
			withFix("give it the runtime_path of %s, and restart containerd", paths.ShimBinary)
	}
	shim, err := exec.LookPath(cmp.Or(h.Path, paths.ShimBinary))
	if err == nil {
		_, err = exec.LookPath(filepath.Join(filepath.Dir(shim), paths.HookBinary))
	}
	var banner []byte
	if err == nil {
		banner, err = exec.CommandContext(ctx, shim, "-v").Output()
	}
	switch {
	case err != nil:
		return newFinding(Fail, "the shim cannot run: %v", err).withFix("install the package again, before containerd restarts and discards the pods")
	case !isGPUGuardShim(shim):
		return newFinding(Fail, "%s is another program under the shim's name", shim).withFix("install the package again")
	case !strings.Contains(string(banner), " "+version.Version+"\n"):
		return newFinding(Warn, "%s is not of this release, %s", shim, version.Version).withFix("remove the other copy of gpuguard, and %s", reinstallAdvice)
	}
	return newFinding(OK, "%q runs %s", containerd.HandlerName, shim)
}

func (p *nodeState) checkAnnotations(context.Context) Finding {
	h, registered := p.handler()
	if !registered {
		return newFinding(Skip, "there is no handler")
	}
	if withheld := h.MissingAnnotationConfig(); len(withheld) > 0 {
		return newFinding(Fail, "the handler keeps annotations from the shim, so checkpoints or grace periods are lost").
			withFix("give it %s, and restart containerd", strings.Join(withheld, " and "))
	}
	return newFinding(OK, "those of pods and of containers reach the shim")
}

func (p *nodeState) checkCgroups(context.Context) Finding {
	mode, root := "v2", cgroup.DeviceRoot()
	if !root.Unified {
		mode = "v1"
	}
	if _, err := os.Stat(filepath.Join(root.Path, "cgroup.procs")); err != nil {
		return newFinding(Fail, "cgroup %s has no device controller: %v", mode, err).withFix("boot with cgroup v2, or mount v1's devices hierarchy")
	}
	h, registered := p.handler()
	if !registered {
		return newFinding(OK, "cgroup %s", mode)
	}
	// Kubelet's own cgroup shows its driver, unless an earlier kubelet has left the other kind.
	_, sliceErr := os.Stat(filepath.Join(root.Path, "kubepods.slice"))
	_, plainErr := os.Stat(filepath.Join(root.Path, "kubepods"))
	systemd := p.handlers.ByName[p.handlers.Default].SystemdCgroup()
	if (sliceErr == nil) != (plainErr == nil) {
		systemd = sliceErr == nil
	}
	driver := map[bool]string{true: "systemd", false: "cgroupfs"}
	if h.SystemdCgroup() != systemd {
		return newFinding(Fail, "the node uses the %s cgroup driver, but the handler %s", driver[systemd], driver[!systemd]).
			withFix("set SystemdCgroup = %t in the handler's options, and restart containerd", systemd)
	}
	return newFinding(OK, "cgroup %s, with the %s driver in kubelet and in the handler", mode, driver[systemd])
}

// isGPUGuardShim tells gpuguard's shim from a copy of the stock one, which would answer all else alike.
func isGPUGuardShim(shim string) bool {
	info, err := buildinfo.ReadFile(shim)
	return err == nil && path.Base(info.Path) == paths.ShimBinary
}
