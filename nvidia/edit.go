package nvidia

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nested"
)

// Creation is a container that is about to be created.
type Creation struct {
	Container workload.Container
	Spec      *specs.Spec
	Bundle    string
	// Runtime is the OCI runtime beneath the shim; empty for runc.
	Runtime string
}

// Edit fits a container's spec to its grant.
func (g *Guard) Edit(ctx context.Context, c Creation) (*Container, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.settings.Mode == config.Off || c.Container.Role == workload.Sandbox {
		return &Container{guard: g}, nil
	}
	if c.Spec.Linux == nil || c.Spec.Process == nil || c.Spec.Root == nil {
		return nil, errors.New("the spec lacks its linux, process or root section")
	}
	if c.Container.Role == workload.Member {
		if err := g.refresh(ctx, c.Container); err != nil {
			return nil, err
		}
	}
	privileged := nested.Privileged(c.Spec)
	granted := g.grant.Container(c.Container.Name, privileged)
	if g.settings.Mode == config.Audit {
		if privileged && len(granted) < len(g.gpus) {
			log.G(ctx).Warnf("audit: the fence would deny this privileged container %d of the node's %d GPUs", len(g.gpus)-len(granted), len(g.gpus))
		}
		return &Container{guard: g}, nil
	}

	visible, err := g.addGPUs(c, granted)
	if err != nil {
		return nil, fmt.Errorf("add the GPUs of container %s: %w", c.Container.Name, err)
	}
	inject.RemoveUngranted(c.Spec, granted)
	inject.SetVisibleDevices(c.Spec.Process, visible)
	if privileged {
		if err := nested.Confine(c.Spec, g.host.UnifiedCgroups); err != nil {
			return nil, err
		}
	}
	return &Container{guard: g, edited: true, visible: visible, namespaced: privileged && g.host.UnifiedCgroups}, nil
}

// addGPUs returns the GPUs that NVIDIA_VISIBLE_DEVICES is to name.
func (g *Guard) addGPUs(c Creation, granted []inventory.GPU) ([]inventory.GPU, error) {
	if len(granted) == 0 {
		return nil, nil
	}
	// NVIDIA's runtime injects what the variable names, after the shim has run.
	visible, chained := granted, strings.HasPrefix(filepath.Base(c.Runtime), "nvidia-container-runtime")
	if chained && inject.HasDriver(c.Spec) {
		visible = nil
	}
	var driver inject.Driver
	if !chained {
		var err error
		if driver, err = inject.LoadDriver(g.settings.CDISpecDirs); err != nil {
			return nil, err
		}
	}
	if err := driver.Inject(c.Spec, granted); err != nil {
		return nil, err
	}
	if len(granted) < len(g.gpus) {
		rootfs := c.Spec.Root.Path
		if !filepath.IsAbs(rootfs) {
			rootfs = filepath.Join(c.Bundle, rootfs)
		}
		inject.NarrowProcfs(c.Spec, g.host.HookPath, rootfs, granted)
	}
	return visible, nil
}
