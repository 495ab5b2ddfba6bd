package allocation

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// isGPUResource reports whether an extended resource is a GPU or a MIG device. The prefix
// nvidia.com/ is not enough, because NICs are also offered under that prefix.
func isGPUResource(resource string) bool {
	return strings.HasPrefix(resource, "nvidia.com/gpu") || strings.HasPrefix(resource, "nvidia.com/mig-")
}

// gkeID matches the device IDs of GKE's plugin. Such an ID has the GPU's minor, then the GPU instance
// if it names a MIG device, then the number of the replica if the device is shared.
var gkeID = regexp.MustCompile(`^nvidia(\d+)(?:/gi(\d+))?(?:/vgpu\d+)?$`)

// findGPU returns the GPU or MIG device that a device plugin's ID refers to.
func findGPU(id string, host []inventory.GPU) (inventory.GPU, error) {
	// NVIDIA's plugin names the replicas of a shared GPU "<uuid>::<n>".
	name, _, _ := strings.Cut(id, "::")
	gke := gkeID.FindStringSubmatch(id)

	var matches func(inventory.GPU) bool
	switch {
	case gke != nil:
		matches = func(gpu inventory.GPU) bool { return isGKEDevice(gpu, gke[1], gke[2]) }
	case strings.HasPrefix(name, "GPU-"), strings.HasPrefix(name, "MIG-"):
		matches = func(gpu inventory.GPU) bool { return gpu.UUID == name }
	default:
		return inventory.GPU{}, fmt.Errorf("device %q is neither the UUID of a GPU or a MIG slice, nor one of GKE's names", id)
	}

	index := slices.IndexFunc(host, matches)
	if index < 0 {
		return inventory.GPU{}, fmt.Errorf("the driver lists no %s among the %d GPUs in %s", name, len(host), inventory.ProcDir)
	}
	return host[index], nil
}

// isGKEDevice reports whether a device matches the parts of a GKE device ID. gpuInstance is empty
// for a whole GPU. GKE always allocates compute instance 0 of a GPU instance.
func isGKEDevice(gpu inventory.GPU, minor, gpuInstance string) bool {
	if strconv.Itoa(int(gpu.Minor)) != minor {
		return false
	}
	if !gpu.IsMIG() {
		return gpuInstance == ""
	}
	return strconv.Itoa(int(gpu.MIG.GPUInstance)) == gpuInstance && gpu.MIG.ComputeInstance == 0
}
