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

// nestedSpecName is the name of the CDI spec for Docker's GPU support. The file is
// in the bundle, so containerd removes it together with the container.
const nestedSpecName = "gpuguard-cdi.json"

// CreateOptions describes a container that is about to be created.
type CreateOptions struct {
	Container workload.Container
	Spec      *specs.Spec
	Bundle    string
	// Runtime is the OCI runtime that the shim runs. It is empty for the default, runc.
	Runtime string
	// NoNested turns off Docker's GPU support in a privileged container.
	NoNested bool
}

// Edit changes a container's spec to match the container's grant. In audit mode, Edit only
// reports what it would deny.
func (f *Fence) Edit(ctx context.Context, opts CreateOptions) (*Container, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.config.Mode == config.Off || opts.Container.Role == workload.Sandbox {
		return &Container{fence: f}, nil
	}
	if opts.Spec.Linux == nil || opts.Spec.Process == nil || opts.Spec.Root == nil {
		return nil, errors.New("the spec lacks its linux, process or root section")
	}
	if opts.Container.Role == workload.Member {
		if err := f.refreshLocked(ctx); err != nil {
			return nil, err
		}
	}

	privileged := nested.Privileged(opts.Spec)
	granted := f.grant.ContainerDevices(opts.Container.Name, privileged, opts.Spec)
	policy := f.policyForLocked(granted)
	if f.config.Mode == config.Audit {
		if finding := auditFinding(opts, f.devices, granted, policy); finding != "" {
			f.reportFinding(ctx, opts.Container.Name, finding)
		}
		return &Container{fence: f}, nil
	}

	container := &Container{fence: f, specEdited: true, privileged: privileged, visibleGPUs: granted.GPUs}
	if err := f.addDevicesLocked(ctx, opts, granted, privileged); err != nil {
		return nil, fmt.Errorf("add the GPUs of container %s: %w", opts.Container.Name, err)
	}
	inject.RemoveDenied(opts.Spec, policy)
	grantedBusIDs := inventory.BusIDs(granted.GPUs)
	if len(grantedBusIDs) < len(inventory.BusIDs(f.devices.GPUs)) {
		container.procBusIDs = grantedBusIDs
	}
	if !privileged {
		return container, nil
	}

	if len(granted.GPUs) > 0 && !opts.NoNested && nested.CanAddDockerSupport(opts.Spec) {
		if len(container.procBusIDs) > 0 {
			nested.KeepProcMountable(opts.Spec)
		}
		if err := f.addDockerSupportLocked(opts, granted, container); err != nil {
			return nil, fmt.Errorf("add Docker's GPU support: %w", err)
		}
	}
	return container, nested.ConfineCgroups(opts.Spec, f.host.UnifiedCgroups)
}

// addDevicesLocked adds the granted device nodes and the driver's files to the spec, and sets
// NVIDIA_VISIBLE_DEVICES.
func (f *Fence) addDevicesLocked(ctx context.Context, opts CreateOptions, granted allocation.DeviceSet, privileged bool) error {
	if err := inject.AddNodes(opts.Spec, granted.Nodes); err != nil {
		return err
	}

	usesNVIDIARuntime := inject.IsNVIDIARuntime(opts.Runtime)
	response, hasResponse := f.record.AllocateResponses[opts.Container.Name]
	if opts.Container.Role == workload.Standalone {
		response = allocation.AllocateResponseFromSpec(opts.Spec)
		hasResponse = true
	}

	if len(granted.GPUs) > 0 {
		if err := f.ensureDriverLocked(ctx); err != nil {
			return err
		}
		injectGPUs := f.driver.Inject
		// Leave the driver's files to NVIDIA's runtime only for a container that the runtime
		// would also handle without the shim. If the device plugin uses CDI, the runtime may
		// be configured so that it cannot find any GPU by its UUID.
		if usesNVIDIARuntime && hasResponse {
			injectGPUs = f.driver.InjectNodes
		}
		if err := injectGPUs(opts.Spec, granted.GPUs); err != nil {
			return err
		}
	}
	if privileged {
		inject.AddMPS(opts.Spec, granted.MPS)
	}

	switch {
	case !usesNVIDIARuntime:
		inject.SetVisibleDevices(opts.Spec.Process, granted.GPUs)
	case inject.HasDriver(opts.Spec):
		// Request no GPUs. NVIDIA's runtime would add the driver's files a second time.
		inject.RestrictRuntimeRequests(opts.Spec, nil, response)
	default:
		inject.RestrictRuntimeRequests(opts.Spec, granted.GPUs, response)
	}
	return nil
}

// addDockerSupportLocked makes "docker run --gpus" work inside a privileged container. It does
// nothing if the driver's files are not known: Docker's own error about --gpus is clearer than
// the failure of a nested container that has no driver files.
func (f *Fence) addDockerSupportLocked(opts CreateOptions, granted allocation.DeviceSet, container *Container) error {
	if !f.driver.Found() {
		return nil
	}

	// An OCI hook takes more time than all the rest of the fence. It is used only where the shim
	// cannot write to the root filesystem: if the root is read-only, or in a user namespace.
	needsHook := opts.Spec.Root.Readonly || len(opts.Spec.Linux.UIDMappings) > 0
	if needsHook {
		inject.AddHook(opts.Spec, f.host.HookPath, dockergpu.InstallCommand)
	} else {
		container.installDockerSupport = true
	}

	path := filepath.Join(opts.Bundle, nestedSpecName)
	cdiSpec := nested.AddDockerSupport(opts.Spec, nested.DockerSupport{
		Devices:           granted,
		Host:              f.devices,
		Driver:            *f.driver,
		HookPath:          f.host.HookPath,
		SpecPath:          path,
		UsesNVIDIARuntime: inject.IsNVIDIARuntime(opts.Runtime),
	})
	data, err := json.Marshal(cdiSpec)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, data, 0o644); err != nil {
		return err
	}
	// A rootless dockerd must be able to read the file, whatever containerd's umask is.
	return os.Chmod(path, 0o644)
}
