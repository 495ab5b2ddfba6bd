package allocation

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// checkpointName is the file in which kubelet records the allocations of device plugins.
const checkpointName = "kubelet_internal_checkpoint"

// checkpointEntry is one element of Data.PodDeviceEntries. The field names are the JSON keys.
type checkpointEntry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	// DeviceIDs is keyed by NUMA node.
	DeviceIDs map[string][]string
	// AllocResp is the device plugin's ContainerAllocateResponse, encoded as protobuf.
	AllocResp []byte
}

// readCheckpoint returns a pod's allocations from kubelet's device plugin checkpoint.
func (k Kubelet) readCheckpoint(uid string) (Record, error) {
	path := filepath.Join(k.DevicePluginDir, checkpointName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		// Kubelet creates the directory when it starts, and writes the file before any allocation
		// succeeds. So if the directory exists but the file does not, no devices are allocated.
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

// parseCheckpoint returns a pod's allocations from the content of the checkpoint. It checks the
// structure strictly, so that a changed format is an error and is never read as "no GPUs". There is
// no other way to detect a change: the file has no version, and its checksum depends on kubelet's
// Go types.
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
	var entries []checkpointEntry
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
			response := record.AllocateResponses[entry.ContainerName]
			if err := response.merge(entry.AllocResp); err != nil {
				return Record{}, fmt.Errorf("the device plugin's answer for container %s: %w", entry.ContainerName, err)
			}
			record.AllocateResponses[entry.ContainerName] = response
		}
	}

	// Kubelet writes the entries in random order. Sort them, so that two records can be compared.
	slices.SortFunc(record.Allocations, func(a, b Allocation) int {
		return cmp.Or(cmp.Compare(a.Container, b.Container), cmp.Compare(a.Resource, b.Resource))
	})
	return record, nil
}
