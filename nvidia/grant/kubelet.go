package grant

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// DevicePluginDir is where kubelet keeps its device checkpoint, whatever its --root-dir.
const DevicePluginDir = "/var/lib/kubelet/device-plugins"

const (
	checkpointName = "kubelet_internal_checkpoint"
	draStateName   = "dra_manager_state"
	draGPUDriver   = "gpu.nvidia.com"
)

// Kubelet reads a pod's allocations from kubelet's records.
type Kubelet struct {
	DevicePluginDir string
	RootDir         string
	// Fallback is asked when the checkpoint cannot be read. The file comes
	// first because it is keyed by UID, covers init containers, and is there
	// when no service is running.
	Fallback func(context.Context, workload.Pod) ([]Allocation, error)
}

// Allocations returns what kubelet gave the pod.
func (k Kubelet) Allocations(ctx context.Context, pod workload.Pod) ([]Allocation, error) {
	if pod.UID == "" {
		return nil, errors.New("the sandbox has no pod UID")
	}
	if holdsGPUClaim(filepath.Join(k.RootDir, draStateName), pod.UID) {
		return nil, errors.New("its GPUs come from a DRA claim, and gpuguard fences only those of a device plugin")
	}
	allocations, fileErr := k.readCheckpoint(pod.UID)
	if fileErr == nil {
		return allocations, nil
	}
	allocations, err := k.Fallback(ctx, pod)
	if err != nil {
		return nil, fmt.Errorf("%w; and the gpuguard agent could not ask kubelet: %w", fileErr, err)
	}
	return allocations, nil
}

func (k Kubelet) readCheckpoint(uid string) ([]Allocation, error) {
	path := filepath.Join(k.DevicePluginDir, checkpointName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// Kubelet makes the directory when it starts, and the file before any
		// allocation succeeds: the one without the other means no devices.
		_, err = os.Stat(k.DevicePluginDir)
		return nil, err
	}
	if err != nil {
		return nil, err
	}
	allocations, err := parseCheckpoint(data, uid)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return allocations, nil
}

// parseCheckpoint is strict about shape, since the file has no version and a
// checksum that depends on kubelet's Go types: a changed format must not read
// as "no GPUs".
func parseCheckpoint(data []byte, uid string) ([]Allocation, error) {
	var file struct {
		Data struct{ PodDeviceEntries json.RawMessage }
	}
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	if file.Data.PodDeviceEntries == nil {
		return nil, errors.New("it has no Data.PodDeviceEntries")
	}
	var entries []struct {
		PodUID, ContainerName, ResourceName string
		// DeviceIDs is keyed by NUMA node.
		DeviceIDs map[string][]string
	}
	if err := json.Unmarshal(file.Data.PodDeviceEntries, &entries); err != nil {
		return nil, err
	}
	var allocations []Allocation
	for _, entry := range entries {
		if entry.PodUID == "" || entry.ContainerName == "" || entry.ResourceName == "" || entry.DeviceIDs == nil {
			return nil, errors.New("an entry lacks its pod, container, resource or devices")
		}
		if entry.PodUID != uid {
			continue
		}
		allocation := Allocation{Container: entry.ContainerName, Resource: entry.ResourceName}
		for _, ids := range entry.DeviceIDs {
			allocation.IDs = append(allocation.IDs, ids...)
		}
		slices.Sort(allocation.IDs)
		allocations = append(allocations, allocation)
	}
	return allocations, nil
}

// holdsGPUClaim turns what would be a pod silently without its GPUs into an
// error. An unreadable file grants nothing, so it need not fail anything.
func holdsGPUClaim(path, uid string) bool {
	var (
		file  struct{ Data string }
		state struct {
			ClaimInfoStateList []struct {
				PodUIDs     map[string]struct{}
				DriverState map[string]struct{}
			}
		}
	)
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &file) != nil || json.Unmarshal([]byte(file.Data), &state) != nil {
		return false
	}
	for _, claim := range state.ClaimInfoStateList {
		_, ofPod := claim.PodUIDs[uid]
		if _, ofGPU := claim.DriverState[draGPUDriver]; ofPod && ofGPU {
			return true
		}
	}
	return false
}
