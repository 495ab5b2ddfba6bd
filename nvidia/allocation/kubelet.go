package allocation

import (
	"cmp"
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

const checkpointName = "kubelet_internal_checkpoint"

// Record is all that kubelet has given one pod.
type Record struct {
	Allocations []Allocation
	// AllocateResponses is what the GPUs' device plugin asked for, by container.
	AllocateResponses map[string]AllocateResponse
}

// HasGPUs reports whether the pod has any, whichever they are.
func (r Record) HasGPUs() bool { return slices.ContainsFunc(r.Allocations, Allocation.isGPU) }

func (a Allocation) isGPU() bool { return isGPUResource(a.Resource) || a.isGPUClaim() }

// InjectsDriver reports whether a device plugin or a DRA driver has kubelet add
// the driver's files, and not only name the GPUs.
func (r Record) InjectsDriver() bool {
	for _, answer := range r.AllocateResponses {
		if len(answer.CDIDevices) > 0 || len(answer.Annotations) > 0 || answer.Mounts["/usr/local/nvidia"] != "" {
			return true
		}
	}
	return slices.ContainsFunc(r.Allocations, Allocation.isGPUClaim)
}

// Kubelet reads a pod's allocations from kubelet's records.
type Kubelet struct {
	DevicePluginDir string
	RootDir         string
	// Fallback is asked when a file cannot be read. The files come first because
	// they are keyed by UID, cover init containers, and are there when no
	// service is running.
	Fallback func(context.Context, workload.Pod) ([]Allocation, error)
}

// Record returns what kubelet gave the pod.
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
	for _, allocation := range listed {
		if isClaim := allocation.isClaim(); isClaim && claimsErr != nil || !isClaim && checkpointErr != nil {
			record.Allocations = append(record.Allocations, allocation)
		}
	}
	return record, nil
}

// FileRecord is [Kubelet.Record] with no fallback.
func (k Kubelet) FileRecord(uid string) (Record, error) {
	record, checkpointErr, claimsErr := k.readFiles(uid)
	return record, cmp.Or(checkpointErr, claimsErr)
}

func (k Kubelet) readFiles(uid string) (record Record, checkpointErr, claimsErr error) {
	record, checkpointErr = k.readCheckpoint(uid)
	claims, claimsErr := readClaims(filepath.Join(k.RootDir, draStateName), uid)
	record.Allocations = append(record.Allocations, claims...)
	return record, checkpointErr, claimsErr
}

// Missing returns the GPUs that PodResources lists for a pod and its files lack.
// The files may have more, since they cover init containers.
func Missing(filed, listed []Allocation) (ids []string) {
	for _, allocation := range listed {
		for _, id := range allocation.IDs {
			has := func(other Allocation) bool {
				return other.Container == allocation.Container && other.Resource == allocation.Resource && slices.Contains(other.IDs, id)
			}
			if allocation.isGPU() && !slices.ContainsFunc(filed, has) {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

func (k Kubelet) readCheckpoint(uid string) (Record, error) {
	path := filepath.Join(k.DevicePluginDir, checkpointName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// Kubelet makes the directory when it starts, and the file before any
		// allocation succeeds: the one without the other means no devices.
		_, err = os.Stat(k.DevicePluginDir)
		return Record{}, err
	}
	if err != nil {
		return Record{}, err
	}
	record, err := parseCheckpoint(data, uid)
	if err != nil {
		return Record{}, fmt.Errorf("read %s: %w", path, err)
	}
	return record, nil
}

// parseCheckpoint is strict about shape, since the file has no version and a
// checksum that depends on kubelet's Go types: a changed format must not read
// as "no GPUs".
func parseCheckpoint(data []byte, uid string) (Record, error) {
	var file struct {
		Data struct{ PodDeviceEntries json.RawMessage }
	}
	if err := json.Unmarshal(data, &file); err != nil {
		return Record{}, err
	}
	if file.Data.PodDeviceEntries == nil {
		return Record{}, errors.New("it has no Data.PodDeviceEntries")
	}
	var entries []struct {
		PodUID, ContainerName, ResourceName string
		// DeviceIDs is keyed by NUMA node.
		DeviceIDs map[string][]string
		AllocResp []byte
	}
	if err := json.Unmarshal(file.Data.PodDeviceEntries, &entries); err != nil {
		return Record{}, err
	}
	record := Record{AllocateResponses: map[string]AllocateResponse{}}
	for _, entry := range entries {
		if entry.PodUID == "" || entry.ContainerName == "" || entry.ResourceName == "" || entry.DeviceIDs == nil {
			return Record{}, errors.New("an entry lacks its pod, container, resource or devices")
		}
		if entry.PodUID != uid {
			continue
		}
		allocation := Allocation{Container: entry.ContainerName, Resource: entry.ResourceName}
		for _, ids := range entry.DeviceIDs {
			allocation.IDs = append(allocation.IDs, ids...)
		}
		slices.Sort(allocation.IDs)
		record.Allocations = append(record.Allocations, allocation)
		if isGPUResource(entry.ResourceName) {
			answer := record.AllocateResponses[entry.ContainerName]
			if err := answer.merge(entry.AllocResp); err != nil {
				return Record{}, fmt.Errorf("the device plugin's answer for container %s: %w", entry.ContainerName, err)
			}
			record.AllocateResponses[entry.ContainerName] = answer
		}
	}
	// Kubelet writes them in a map's order.
	slices.SortFunc(record.Allocations, func(a, b Allocation) int {
		return cmp.Or(cmp.Compare(a.Container, b.Container), cmp.Compare(a.Resource, b.Resource))
	})
	return record, nil
}
