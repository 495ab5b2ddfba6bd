package nvidia

import (
	"fmt"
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

// Container is the fence's part in a container's life after [Fence.Edit].
type Container struct {
	fence *Fence
	// edited is set if the spec names the visible GPUs.
	edited, privileged bool
	visible            []inventory.GPU
	// listed is the bus IDs that procfs is to list, if not all.
	listed []string
	// offersDocker is set if the kit is mounted, and no hook links it.
	offersDocker bool
	// vacated is the cgroup whose processes were moved to a leaf.
	vacated atomic.Pointer[cgroup.Group]
}

// ReachesNewDevices reports whether only the fence keeps the container from
// devices that the host gains later, so that its guard has to [Fence.RefreshDevices] them.
func (c *Container) ReachesNewDevices() bool { return c.privileged }

// Fence returns that of the container's pod.
func (c *Container) Fence() *Fence { return c.fence }

// beforeStart fences a container that is created and not yet started. The
// group is nil for one that is being restored from a checkpoint.
func (c *Container) beforeStart(group *cgroup.Group, pid int) error {
	if err := c.fence.enforce(group); err != nil || group == nil {
		return err
	}
	return c.setup(group, pid)
}

// Start is [Container.beforeStart] and then start, in less time.
func (c *Container) Start(group *cgroup.Group, pid int, start func() error) error {
	if group == nil || !c.hasCgroupNamespace() {
		if err := c.beforeStart(group, pid); err != nil {
			return err
		}
		return start()
	}
	if err := c.fence.enforce(group); err != nil {
		return err
	}
	// To move a process the kernel waits about as long as runc takes to load.
	return whileStopped(pid, func() error { return c.setup(group, pid) }, start)
}

// hasCgroupNamespace reports whether the spec was given a cgroup namespace.
func (c *Container) hasCgroupNamespace() bool { return c.privileged && c.fence.host.UnifiedCgroups }

func (c *Container) setup(group *cgroup.Group, pid int) error {
	var tasks errgroup.Group
	if c.hasCgroupNamespace() {
		tasks.Go(func() error {
			if err := nested.MoveToLeafCgroup(*group, pid); err != nil {
				return fmt.Errorf("prepare the cgroup for nested containers: %w", err)
			}
			c.vacated.Store(group)
			return nil
		})
	}
	if len(c.listed) > 0 || c.offersDocker {
		tasks.Go(func() error { return rootfs.InMountNamespace(pid, c.setupRootfs) })
	}
	return tasks.Wait()
}

func (c *Container) setupRootfs(descriptors rootfs.Descriptors) error {
	root := rootfs.Root{Path: "/", Descriptors: descriptors}
	if len(c.listed) > 0 {
		if err := rootfs.RestrictProcGPUs(root, c.listed); err != nil {
			return fmt.Errorf("leave other GPUs out of /proc/driver/nvidia: %w", err)
		}
	}
	if c.offersDocker {
		return dockergpu.Install(root)
	}
	return nil
}

// EditExec makes an exec's process agree with its container's. containerd
// builds it from its own copy of the spec, which has none of the shim's edits.
func (c *Container) EditExec(process *specs.Process) {
	if c.edited {
		inject.SetVisibleDevices(process, c.visible)
	}
}

// AfterResize follows a change of the container's limits.
func (c *Container) AfterResize() error {
	if group := c.vacated.Load(); group != nil {
		return nested.MirrorLimits(*group)
	}
	return nil
}
