package nvidia

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/dockergpu"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nested"
)

// nestedSpecName is the kit's CDI spec in the bundle, which containerd removes.
const nestedSpecName = "gpuguard-cdi.json"

// CreateOptions is a container that is about to be created.
type CreateOptions struct {
	Container workload.Container
	Spec      *specs.Spec
	Bundle    string
	// Runtime is the OCI runtime beneath the shim; empty for runc.
	Runtime string
	// NoNested leaves Docker's GPU support out of a privileged container.
	NoNested bool
}

// Edit fits a container's spec to its grant.
func (g *Fence) Edit(ctx context.Context, c CreateOptions) (*Container, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.config.Mode == config.Off || c.Container.Role == workload.Sandbox {
		return &Container{fence: g}, nil
	}
	if c.Spec.Linux == nil || c.Spec.Process == nil || c.Spec.Root == nil {
		return nil, errors.New("the spec lacks its linux, process or root section")
	}
	if c.Container.Role == workload.Member {
		if err := g.refreshLocked(ctx); err != nil {
			return nil, err
		}
	}
	privileged := nested.Privileged(c.Spec)
	share := g.grant.ContainerDevices(c.Container.Name, privileged, c.Spec)
	policy := g.policyForLocked(share)
	if g.config.Mode == config.Audit {
		if finding := auditFinding(c, g.devices, share, policy); finding != "" {
			g.reportFinding(ctx, c.Container.Name, finding)
		}
		return &Container{fence: g}, nil
	}

	edited := &Container{fence: g, edited: true, privileged: privileged, visible: share.GPUs}
	if err := g.addDevicesLocked(ctx, c, share, privileged); err != nil {
		return nil, fmt.Errorf("add the GPUs of container %s: %w", c.Container.Name, err)
	}
	inject.RemoveDenied(c.Spec, policy)
	if own := inventory.BusIDs(share.GPUs); len(own) < len(inventory.BusIDs(g.devices.GPUs)) {
		edited.listed = own
	}
	if !privileged {
		return edited, nil
	}
	if len(share.GPUs) > 0 && !c.NoNested && nested.CanAddDockerSupport(c.Spec) {
		if len(edited.listed) > 0 {
			nested.KeepProcMountable(c.Spec)
		}
		if err := g.addDockerSupportLocked(c, share, edited); err != nil {
			return nil, fmt.Errorf("add Docker's GPU support: %w", err)
		}
	}
	return edited, nested.ConfineCgroups(c.Spec, g.host.UnifiedCgroups)
}

func (g *Fence) addDevicesLocked(ctx context.Context, c CreateOptions, share allocation.DeviceSet, privileged bool) error {
	if err := inject.AddNodes(c.Spec, share.Nodes); err != nil {
		return err
	}
	chained := inject.IsNVIDIARuntime(c.Runtime)
	answer, answered := g.record.AllocateResponses[c.Container.Name]
	if c.Container.Role == workload.Standalone {
		answer, answered = allocation.AllocateResponseFromSpec(c.Spec), true
	}
	if len(share.GPUs) > 0 {
		if err := g.ensureDriverLocked(ctx); err != nil {
			return err
		}
		add := g.driver.Inject
		// NVIDIA's runtime is left only the containers that it would serve without the
		// shim. Where the plugin uses CDI, it may be set up to know no GPU by its UUID.
		if chained && answered {
			add = g.driver.InjectNodes
		}
		if err := add(c.Spec, share.GPUs); err != nil {
			return err
		}
	}
	if privileged {
		inject.AddMPS(c.Spec, share.MPS)
	}
	switch {
	case !chained:
		inject.SetVisibleDevices(c.Spec.Process, share.GPUs)
	// That runtime injects what it is asked for, even if the spec has it.
	case inject.HasDriver(c.Spec):
		inject.RequestOnly(c.Spec, nil, answer)
	default:
		inject.RequestOnly(c.Spec, share.GPUs, answer)
	}
	return nil
}

// addDockerSupportLocked offers no --gpus where the driver's files are not known: Docker's own
// error says more than a nested container without them would.
func (g *Fence) addDockerSupportLocked(c CreateOptions, share allocation.DeviceSet, edited *Container) error {
	if !g.driver.Found() {
		return nil
	}
	// A hook costs more than all the rest of the fence, but only it can write to these roots.
	if edited.offersDocker = !c.Spec.Root.Readonly && len(c.Spec.Linux.UIDMappings) == 0; !edited.offersDocker {
		inject.AddHook(c.Spec, g.host.HookPath, dockergpu.InstallCommand)
	}
	path := filepath.Join(c.Bundle, nestedSpecName)
	text, err := json.Marshal(nested.AddDockerSupport(c.Spec, nested.DockerSupport{
		Devices: share, Host: g.devices, Driver: *g.driver, HookPath: g.host.HookPath, SpecPath: path, Chained: inject.IsNVIDIARuntime(c.Runtime),
	}))
	if err != nil {
		return err
	}
	// A rootless dockerd reads it too, whatever containerd's umask.
	return errors.Join(os.WriteFile(path, text, 0o644), os.Chmod(path, 0o644))
}
