package nvidia

import (
	"fmt"
	"sync/atomic"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/rootfs"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nested"
	"github.com/gpuguard/gpuguard/nvidia/procview"
)

// Container is the fence's part in a container's life after [Guard.Edit].
type Container struct {
	guard *Guard
	// edited is set if the spec names the visible GPUs.
	edited, privileged bool
	visible            []inventory.GPU
	// listed is the bus IDs that procfs is to list, if not all.
	listed []string
	// vacated is the cgroup whose processes were moved to a leaf.
	vacated atomic.Pointer[cgroup.Group]
}

// ReachesNewDevices reports whether only the fence keeps the container from
// devices that the host gains later, so that its guard has to [Guard.Follow] them.
func (c *Container) ReachesNewDevices() bool { return c.privileged }

// Guard returns that of the container's pod.
func (c *Container) Guard() *Guard { return c.guard }

// BeforeStart fences a container that is created and not yet started. The
// group is nil for one that is being restored from a checkpoint.
func (c *Container) BeforeStart(group *cgroup.Group, pid int) error {
	if err := c.guard.enforce(group); err != nil || group == nil {
		return err
	}
	if err := c.narrowProcfs(pid); err != nil {
		return fmt.Errorf("leave other GPUs out of /proc/driver/nvidia: %w", err)
	}
	// Only then was the spec given a cgroup namespace.
	if !c.privileged || !c.guard.host.UnifiedCgroups {
		return nil
	}
	if err := nested.VacateRoot(*group, pid); err != nil {
		return fmt.Errorf("prepare the cgroup for nested containers: %w", err)
	}
	c.vacated.Store(group)
	return nil
}

// narrowProcfs needs no hook, which would cost more than all the rest of the fence.
func (c *Container) narrowProcfs(pid int) error {
	if len(c.listed) == 0 {
		return nil
	}
	return rootfs.Enter(pid, func(descriptors rootfs.Descriptors) error {
		return procview.Narrow(rootfs.Root{Path: "/", Descriptors: descriptors}, c.listed)
	})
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
