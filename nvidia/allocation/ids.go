package allocation

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// isGPUResource leaves out the NICs that are also offered under nvidia.com/.
func isGPUResource(resource string) bool {
	return strings.HasPrefix(resource, "nvidia.com/gpu") || strings.HasPrefix(resource, "nvidia.com/mig-")
}

// gkeID has a GPU's minor, a slice's GPU instance, and the number of a replica.
var gkeID = regexp.MustCompile(`^nvidia(\d+)(?:/gi(\d+))?(?:/vgpu\d+)?$`)

// findGPU returns the GPU that a device plugin means by an ID.
func findGPU(id string, host []inventory.GPU) (inventory.GPU, error) {
	// NVIDIA's plugin numbers the replicas of a shared GPU "<uuid>::<n>".
	name, _, _ := strings.Cut(id, "::")
	matches := func(gpu inventory.GPU) bool { return gpu.UUID == name }
	if gke := gkeID.FindStringSubmatch(id); gke != nil {
		matches = func(gpu inventory.GPU) bool { return isGKEDevice(gpu, gke[1], gke[2]) }
	} else if !strings.HasPrefix(name, "GPU-") && !strings.HasPrefix(name, "MIG-") {
		return inventory.GPU{}, fmt.Errorf("device %q is neither the UUID of a GPU or a MIG slice, nor one of GKE's names", id)
	}
	index := slices.IndexFunc(host, matches)
	if index < 0 {
		return inventory.GPU{}, fmt.Errorf("the driver lists no %s among the %d GPUs in %s", name, len(host), inventory.ProcDir)
	}
	return host[index], nil
}

// isGKEDevice knows that GKE hands out a GPU instance with its compute instance 0.
func isGKEDevice(gpu inventory.GPU, minor, gpuInstance string) bool {
	if strconv.Itoa(int(gpu.Minor)) != minor || gpu.IsMIG() != (gpuInstance != "") {
		return false
	}
	return !gpu.IsMIG() || strconv.Itoa(int(gpu.MIG.GPUInstance)) == gpuInstance && gpu.MIG.ComputeInstance == 0
}
