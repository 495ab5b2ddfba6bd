package allocation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// DevicePluginDir is where kubelet keeps its device plugin checkpoint. It does not depend on --root-dir.
const DevicePluginDir = "/var/lib/kubelet/device-plugins"

// Record is all the devices that kubelet has allocated to one pod.
type Record struct {
	Allocations []Allocation
	// AllocateResponses has the responses of the GPU device plugin, by container name.
	AllocateResponses map[string]AllocateResponse
}

// HasGPUs reports whether the pod has any GPU allocation. It does not look up the GPUs on the host.
func (r Record) HasGPUs() bool { return slices.ContainsFunc(r.Allocations, Allocation.isGPU) }

func (a Allocation) isGPU() bool { return isGPUResource(a.Resource) || a.isGPUClaim() }

// InjectsDriver reports whether a device plugin or a DRA driver makes kubelet add the driver's
// files to the pod, and not only the names of the GPUs.
func (r Record) InjectsDriver() bool {
	for _, response := range r.AllocateResponses {
		usesCDI := len(response.CDIDevices) > 0 || len(response.Annotations) > 0
		mountsDriver := response.Mounts["/usr/local/nvidia"] != ""
		if usesCDI || mountsDriver {
			return true
		}
	}
	return slices.ContainsFunc(r.Allocations, Allocation.isGPUClaim)
}

// Kubelet reads a pod's allocations from kubelet's files.
type Kubelet struct {
	DevicePluginDir string
	RootDir         string
	// Fallback is called when a file cannot be read. The files are preferred because they are keyed
	// by pod UID, include init containers, and can be read when no service is running.
	Fallback func(context.Context, workload.Pod) ([]Allocation, error)
}

// Record returns the devices that kubelet has allocated to the pod.
func (k Kubelet) Record(ctx context.Context, pod workload.Pod) (Record, error) {
	if pod.UID == "" {
		return Record{}, errors.New("the sandbox has no pod UID")
	}
	record, checkpointErr, claimsErr := k.readFiles(pod.UID)
	fileErr := cmp.Or(checkpointErr, claimsErr)
	if fileErr == nil {
		return record, nil
	}

	listed, err := k.Fallback(ctx, pod)
	if err != nil {
		return Record{}, fmt.Errorf("%w; and the gpuguard agent could not ask kubelet: %w", fileErr, err)
	}
	// Take from the fallback only the kinds of allocation whose file could not be read.
	for _, allocation := range listed {
		readErr := checkpointErr
		if allocation.isClaim() {
			readErr = claimsErr
		}
		if readErr != nil {
			record.Allocations = append(record.Allocations, allocation)
		}
	}
	return record, nil
}

// FileRecord is like [Kubelet.Record], but never calls the fallback.
func (k Kubelet) FileRecord(uid string) (Record, error) {
	record, checkpointErr, claimsErr := k.readFiles(uid)
	return record, cmp.Or(checkpointErr, claimsErr)
}

// readFiles reads the device plugin checkpoint and the DRA state. If only one of the
// files can be read, the record has the allocations from that file.
func (k Kubelet) readFiles(uid string) (record Record, checkpointErr, claimsErr error) {
	record, checkpointErr = k.readCheckpoint(uid)
	claims, claimsErr := readClaims(filepath.Join(k.RootDir, draStateName), uid)
	record.Allocations = append(record.Allocations, claims...)
	return record, checkpointErr, claimsErr
}

// Missing returns the IDs of a pod's GPUs that the PodResources service lists but kubelet's files
// do not. Extra GPUs in the files are expected, because only the files include init containers.
func Missing(fromFiles, fromService []Allocation) (ids []string) {
	for _, allocation := range fromService {
		if !allocation.isGPU() {
			continue
		}
		for _, id := range allocation.IDs {
			inFiles := slices.ContainsFunc(fromFiles, func(other Allocation) bool {
				return other.Container == allocation.Container &&
					other.Resource == allocation.Resource &&
					slices.Contains(other.IDs, id)
			})
			if !inFiles {
				ids = append(ids, id)
			}
		}
	}
	return ids
}
