// Package dockergpu defines the files that let a Docker daemon in a privileged
// container give the pod's GPUs to its own containers: the gpuguard-hook binary, and
// a CDI spec that lists only the pod's GPUs. The shim writes the CDI spec, and
// Docker or gpuguard-hook reads it.
package dockergpu

import (
	"fmt"
	"strings"

	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// Paths of the files in the container. They are not under /run or /tmp, because
// images mount over those directories and pods share them between containers.
const (
	Dir      = "/usr/libexec/gpuguard"
	HookPath = Dir + "/hook"
	SpecPath = Dir + "/cdi.json"
)

// Subcommands of gpuguard-hook that appear in OCI and CDI specs.
const (
	LinkDriverCommand = "link-driver"
	InstallCommand    = "offer-docker"
)

// Select returns the edits for a comma-separated list of GPU names, in the form that
// Docker passes to the hook for --gpus. As with NVIDIA's hook, "none" selects only the
// driver's files, and "" and "void" select nothing, unless the spec has a device of that name.
func Select(spec *cdispecs.Spec, list string) (cdispecs.ContainerEdits, error) {
	editsByName := map[string]cdispecs.ContainerEdits{"none": {}}
	for _, device := range spec.Devices {
		editsByName[device.Name] = device.ContainerEdits
	}

	_, isDeviceName := editsByName[list]
	meansNothing := list == "" || list == "void"
	if meansNothing && !isDeviceName {
		return cdispecs.ContainerEdits{}, nil
	}

	edits := spec.ContainerEdits
	for name := range strings.SplitSeq(list, ",") {
		unqualifiedName := strings.TrimPrefix(strings.TrimSpace(name), spec.Kind+"=")
		deviceEdits, ok := editsByName[unqualifiedName]
		if !ok {
			err := fmt.Errorf("%.80q is not among this pod's GPUs, which are: %s", name, formatGPUs(spec))
			return cdispecs.ContainerEdits{}, err
		}
		edits.DeviceNodes = append(edits.DeviceNodes, deviceEdits.DeviceNodes...)
		edits.Hooks = append(edits.Hooks, deviceEdits.Hooks...)
	}
	return edits, nil
}

// formatGPUs lists the spec's GPUs for an error message, as in "0 (GPU-a), 1 (GPU-b)".
func formatGPUs(spec *cdispecs.Spec) string {
	var gpus []string
	for _, device := range spec.Devices {
		// The spec lists each GPU under several names. Only the UUID contains a hyphen.
		if strings.Contains(device.Name, "-") {
			gpus = append(gpus, fmt.Sprintf("%d (%s)", len(gpus), device.Name))
		}
	}
	return strings.Join(gpus, ", ")
}
