package allocation

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// ClaimPrefix starts the Resource of an [Allocation] that represents a DRA claim. The DRA driver's
// name follows it. Such an allocation has no Container, and its IDs are CDI device names.
const ClaimPrefix = "claim:"

// draStateName is the file in kubelet's root directory that records the prepared DRA claims.
const draStateName = "dra_manager_state"

func (a Allocation) isClaim() bool { return strings.HasPrefix(a.Resource, ClaimPrefix) }

func (a Allocation) isGPUClaim() bool { return a.Resource == ClaimPrefix+"gpu.nvidia.com" }

// readClaims returns the claims that kubelet has prepared for a pod. If the file does not contain
// the pod's UID, the pod has no claims, and the file's format is not checked.
func readClaims(path, uid string) ([]Allocation, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if !bytes.Contains(data, []byte(uid)) {
		return nil, nil
	}
	claims, err := parseClaims(data, uid)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return claims, nil
}

// parseClaims returns a pod's claims from the content of the DRA state file. The file's Data
// field is a string that holds a second JSON document.
func parseClaims(data []byte, uid string) (claims []Allocation, err error) {
	var (
		file  struct{ Data string }
		state struct {
			ClaimInfoStateList []struct {
				PodUIDs     map[string]struct{}
				DriverState map[string]struct {
					Devices []struct{ CDIDeviceIDs []string }
				}
			}
		}
	)
	if err := json.Unmarshal(data, &file); err != nil {
		return nil, err
	}
	err = json.Unmarshal([]byte(file.Data), &state)
	if err != nil || state.ClaimInfoStateList == nil {
		return nil, errors.New("it has no Data.ClaimInfoStateList of the known shape")
	}

	for _, claim := range state.ClaimInfoStateList {
		if _, ok := claim.PodUIDs[uid]; !ok {
			continue
		}
		for _, driver := range slices.Sorted(maps.Keys(claim.DriverState)) {
			allocation := Allocation{Resource: ClaimPrefix + driver}
			for _, device := range claim.DriverState[driver].Devices {
				allocation.IDs = append(allocation.IDs, device.CDIDeviceIDs...)
			}
			claims = append(claims, allocation)
		}
	}
	slices.SortFunc(claims, func(a, b Allocation) int { return slices.Compare(a.IDs, b.IDs) })
	return claims, nil
}

// CDIResolver returns an otherwise empty spec to which the named CDI devices have been added.
type CDIResolver func(names []string) (*specs.Spec, error)

// resolveClaim returns the devices of a DRA claim. It identifies them by the device nodes of the
// claim's CDI devices, because the CDI names differ between releases of NVIDIA's DRA driver.
func resolveClaim(claim Allocation, host inventory.Host, resolve CDIResolver) (DeviceSet, error) {
	spec, err := resolve(claim.IDs)
	if err != nil {
		// Another vendor's CDI specs may be in a directory that containerd reads and gpuguard does not.
		if !strings.HasSuffix(claim.Resource, "nvidia.com") {
			return DeviceSet{}, nil
		}
		return DeviceSet{}, err
	}

	devices := DeviceSet{
		GPUs: inventory.Usable(gpusInSpec(spec, host.GPUs)),
		MPS:  AllocateResponseFromSpec(spec).mps(),
	}
	var gpuNodes []inventory.DeviceNode
	for _, gpu := range devices.GPUs {
		gpuNodes = append(gpuNodes, gpu.Nodes()...)
	}

	for _, device := range spec.Linux.Devices {
		node := inventory.DeviceNode{Path: device.Path, Major: uint32(device.Major), Minor: uint32(device.Minor)}
		if device.Type != "c" || containsDevice(gpuNodes, node) {
			continue
		}
		if inventory.IsGPU(device.Major, device.Minor) {
			return DeviceSet{}, fmt.Errorf("the driver lists no GPU behind %s", device.Path)
		}
		if node.Major == host.CapsMajor || node.Major == host.ChannelMajor {
			devices.Nodes = append(devices.Nodes, node)
		}
	}
	return devices, nil
}

// gpusInSpec returns the GPUs whose device nodes are all in the spec.
func gpusInSpec(spec *specs.Spec, gpus []inventory.GPU) []inventory.GPU {
	isMissing := func(node inventory.DeviceNode) bool { return !specHasNode(spec, node) }
	return slices.DeleteFunc(slices.Clone(gpus), func(gpu inventory.GPU) bool {
		return slices.ContainsFunc(gpu.Nodes(), isMissing)
	})
}

func specHasNode(spec *specs.Spec, node inventory.DeviceNode) bool {
	return slices.ContainsFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool {
		return d.Type == "c" && d.Major == int64(node.Major) && d.Minor == int64(node.Minor)
	})
}

// containsDevice reports whether nodes has a node with the same major and minor, under any path.
func containsDevice(nodes []inventory.DeviceNode, node inventory.DeviceNode) bool {
	return slices.ContainsFunc(nodes, func(other inventory.DeviceNode) bool {
		return other.Major == node.Major && other.Minor == node.Minor
	})
}
