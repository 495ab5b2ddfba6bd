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

func (p *patient) checkContainerd(context.Context) Finding {
	own := p.settings.Containerd.Address
	if kubelets := socket.Path(p.kubelet.Startup.RuntimeEndpoint); kubelets != "" && kubelets != socket.Path(own) {
		return found(Fail, "kubelet uses %s, but containerd.address is %s", kubelets, own).mend("%s, which sets it", reinstall)
	}
	if p.handlersErr != nil {
		return found(Fail, "CRI does not answer at %s: %v", own, p.handlersErr).mend("start containerd with its CRI plugin, or set containerd.address")
	}
	return found(OK, "CRI answers at %s", own)
}

func (p *patient) handler() (h containerd.Handler, registered bool) {
	h, registered = p.handlers.ByName[containerd.HandlerName]
	return h, registered
}

func (p *patient) checkHandler(ctx context.Context) Finding {
	h, registered := p.handler()
	switch {
	case p.handlersErr != nil:
		return found(Skip, "containerd does not answer")
	case !registered:
		return found(Fail, "containerd has no handler %q", containerd.HandlerName).mend("%s", reinstall)
	case !h.IsGuarded():
		return found(Fail, "the handler runs %s, so its pods are not guarded", cmp.Or(h.Path, "the stock shim")).
			mend("give it the runtime_path of %s, and restart containerd", paths.ShimBinary)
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
		return found(Fail, "the shim cannot run: %v", err).mend("install the package again, before containerd restarts and discards the pods")
	case !isOwnBuild(shim):
		return found(Fail, "%s is another program under the shim's name", shim).mend("install the package again")
	case !strings.Contains(string(banner), " "+version.Version+"\n"):
		return found(Warn, "%s is not of this release, %s", shim, version.Version).mend("remove the other copy of gpuguard, and %s", reinstall)
	}
	return found(OK, "%q runs %s", containerd.HandlerName, shim)
}

func (p *patient) checkAnnotations(context.Context) Finding {
	h, registered := p.handler()
	if !registered {
		return found(Skip, "there is no handler")
	}
	if withheld := h.MissingAnnotationConfig(); len(withheld) > 0 {
		return found(Fail, "the handler keeps annotations from the shim, so checkpoints or grace periods are lost").
			mend("give it %s, and restart containerd", strings.Join(withheld, " and "))
	}
	return found(OK, "those of pods and of containers reach the shim")
}

func (p *patient) checkCgroups(context.Context) Finding {
	mode, root := "v2", cgroup.DeviceRoot()
	if !root.Unified {
		mode = "v1"
	}
	if _, err := os.Stat(filepath.Join(root.Path, "cgroup.procs")); err != nil {
		return found(Fail, "cgroup %s has no device controller: %v", mode, err).mend("boot with cgroup v2, or mount v1's devices hierarchy")
	}
	h, registered := p.handler()
	if !registered {
		return found(OK, "cgroup %s", mode)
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
		return found(Fail, "the node uses the %s cgroup driver, but the handler %s", driver[systemd], driver[!systemd]).
			mend("set SystemdCgroup = %t in the handler's options, and restart containerd", systemd)
	}
	return found(OK, "cgroup %s, with the %s driver in kubelet and in the handler", mode, driver[systemd])
}

// isOwnBuild tells gpuguard's shim from a copy of the stock one, which would answer all else alike.
func isOwnBuild(shim string) bool {
	info, err := buildinfo.ReadFile(shim)
	return err == nil && path.Base(info.Path) == paths.ShimBinary
}
