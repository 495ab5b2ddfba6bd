package nvidia

import (
	"fmt"
	"slices"
	"sync/atomic"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nested"
	"github.com/gpuguard/gpuguard/nvidia/rootfs"
)

// Container is the fence's state for one container. [Fence.Edit] returns it.
type Container struct {
	fence *Fence
	// specEdited is set if the fence has edited the spec. If it is not set, all the fields below are zero.
	specEdited  bool
	privileged  bool
	visibleGPUs []inventory.GPU
	// procBusIDs has the bus IDs to list in the container's /proc/driver/nvidia/gpus.
	// If it is empty, that directory is not changed.
	procBusIDs []string
	// installDockerSupport is set if Docker's GPU support is mounted in the container, and the
	// shim must create the links to it because no OCI hook does.
	installDockerSupport bool
	// leafParent is the container's cgroup, once the container's process has been moved to a leaf below it.
	leafParent atomic.Pointer[cgroup.Group]
}

// ReachesNewDevices reports whether only the fence stops the container from opening devices that
// appear on the host later. If so, the caller must call [Fence.RefreshDevices] when devices change.
func (c *Container) ReachesNewDevices() bool { return c.privileged }

// HasGPUs reports whether the container has been given GPUs. If the fence has not edited the spec, only the spec can show that.
func (c *Container) HasGPUs(spec *specs.Spec) bool {
	if c.specEdited || spec.Linux == nil {
		return len(c.visibleGPUs) > 0
	}
	return slices.ContainsFunc(spec.Linux.Devices, func(device specs.LinuxDevice) bool { return device.Path == "/dev/nvidiactl" })
}

// Fence returns the fence that the container belongs to.
func (c *Container) Fence() *Fence { return c.fence }

// Start fences and sets up a created container, and calls start to start it. None of the
// container's own code runs before the fence and the setup are complete.
//
// group is nil if the container's cgroup is not known. That is the case for a container that is
// being restored from a CRIU checkpoint, which has no process yet. Such a container gets no setup,
// and in enforce mode its pod's cgroup must already be fenced.
func (c *Container) Start(group *cgroup.Group, pid int, start func() error) error {
	if err := c.fence.enforce(group); err != nil {
		return err
	}
	if group == nil {
		return start()
	}
	if c.hasCgroupNamespace() {
		// The setup moves the process to a leaf cgroup. The kernel takes about as long for
		// that as runc takes to load, so the setup and the start run concurrently.
		return whileStopped(pid, func() error { return c.setup(group, pid) }, start)
	}
	if err := c.setup(group, pid); err != nil {
		return err
	}
	return start()
}

// hasCgroupNamespace reports whether [Fence.Edit] gave the container a cgroup namespace.
func (c *Container) hasCgroupNamespace() bool { return c.privileged && c.fence.host.UnifiedCgroups }

// setup prepares the container's cgroup and its root filesystem, concurrently.
func (c *Container) setup(group *cgroup.Group, pid int) error {
	var tasks errgroup.Group
	if c.hasCgroupNamespace() {
		tasks.Go(func() error {
			if err := nested.MoveToLeafCgroup(*group, pid); err != nil {
				return fmt.Errorf("prepare the cgroup for nested containers: %w", err)
			}
			c.leafParent.Store(group)
			return nil
		})
	}
	if len(c.procBusIDs) > 0 || c.installDockerSupport {
		tasks.Go(func() error { return rootfs.InMountNamespace(pid, c.setupRootfs) })
	}
	return tasks.Wait()
}

// setupRootfs hides other GPUs in procfs, and installs Docker's GPU support. It runs in the
// container's mount namespace.
func (c *Container) setupRootfs(descriptors rootfs.Descriptors) error {
	root := rootfs.Root{Path: "/", Descriptors: descriptors}
	if len(c.procBusIDs) > 0 {
		if err := rootfs.RestrictProcGPUs(root, c.procBusIDs); err != nil {
			return fmt.Errorf("leave other GPUs out of /proc/driver/nvidia: %w", err)
		}
	}
	if c.installDockerSupport {
		return dockergpu.Install(root)
	}
	return nil
}

// EditExec sets an exec process's NVIDIA_VISIBLE_DEVICES to the container's granted GPUs. containerd
// builds the process from its own copy of the spec, which has none of the shim's edits.
func (c *Container) EditExec(process *specs.Process) {
	if c.specEdited {
		inject.SetVisibleDevices(process, c.visibleGPUs)
	}
}

// AfterResize copies the container's changed limits to its leaf cgroup, if it has one.
func (c *Container) AfterResize() error {
	if group := c.leafParent.Load(); group != nil {
		return nested.MirrorLimits(*group)
	}
	return nil
}
