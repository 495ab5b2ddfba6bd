// Package dockergpu is what a privileged container gets so that its Docker daemon can
// hand out the pod's GPUs: the hook, and a CDI spec of those GPUs alone. The
// shim writes the spec, and Docker or the hook reads it.
package dockergpu

import (
	"fmt"
	"strings"

	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

// The kit's place in the container. Images mount over /run and /tmp, and pods
// share them between containers.
const (
	Dir      = "/usr/libexec/gpuguard"
	HookPath = Dir + "/hook"
	SpecPath = Dir + "/cdi.json"
)

// The commands of gpuguard-hook that specs name.
const (
	LinkDriverCommand = "link-driver"
	InstallCommand    = "offer-docker"
)

// Select returns the edits for a list of GPUs as Docker's --gpus passes it on.
func Select(spec *cdispecs.Spec, list string) (cdispecs.ContainerEdits, error) {
	byName := map[string]cdispecs.ContainerEdits{"none": {}}
	var uuids []string
	for _, device := range spec.Devices {
		byName[device.Name] = device.ContainerEdits
		if strings.Contains(device.Name, "-") {
			uuids = append(uuids, fmt.Sprintf("%d (%s)", len(uuids), device.Name))
		}
	}
	// As with NVIDIA's hook, these ask for nothing, and "none" for the driver alone.
	if _, known := byName[list]; !known && (list == "" || list == "void") {
		return cdispecs.ContainerEdits{}, nil
	}
	edits := spec.ContainerEdits
	for name := range strings.SplitSeq(list, ",") {
		device, known := byName[strings.TrimPrefix(strings.TrimSpace(name), spec.Kind+"=")]
		if !known {
			return cdispecs.ContainerEdits{}, fmt.Errorf("%.80q is not among this pod's GPUs, which are: %s", name, strings.Join(uuids, ", "))
		}
		edits.DeviceNodes = append(edits.DeviceNodes, device.DeviceNodes...)
		edits.Hooks = append(edits.Hooks, device.Hooks...)
	}
	return edits, nil
}
