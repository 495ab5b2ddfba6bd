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

// ClaimPrefix and a DRA driver's name are the resource of an [Allocation] that
// stands for a claim. It belongs to no container, and its IDs are CDI names.
const ClaimPrefix = "claim:"

const draStateName = "dra_manager_state"

func (a Allocation) isClaim() bool { return strings.HasPrefix(a.Resource, ClaimPrefix) }

func (a Allocation) isGPUClaim() bool { return a.Resource == ClaimPrefix+"gpu.nvidia.com" }

// readClaims returns the claims that kubelet has prepared for a pod. A file
// that does not mention the pod, in whatever format, gives it none.
func readClaims(path, uid string) ([]Allocation, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !bytes.Contains(data, []byte(uid)) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	claims, err := parseClaims(data, uid)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return claims, nil
}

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
	if json.Unmarshal([]byte(file.Data), &state) != nil || state.ClaimInfoStateList == nil {
		return nil, errors.New("it has no Data.ClaimInfoStateList of the known shape")
	}
	for _, claim := range state.ClaimInfoStateList {
		if _, ofPod := claim.PodUIDs[uid]; !ofPod {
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

// CDIResolver returns what CDI devices add to an empty spec.
type CDIResolver func(names []string) (*specs.Spec, error)

// resolveClaim goes by the nodes of a claim's CDI devices, because the names
// that NVIDIA's driver gives them have changed between its releases.
func resolveClaim(claim Allocation, host inventory.Host, resolve CDIResolver) (DeviceSet, error) {
	added, err := resolve(claim.IDs)
	if err != nil {
		// Another vendor's specs may be where only containerd looks.
		if !strings.HasSuffix(claim.Resource, "nvidia.com") {
			return DeviceSet{}, nil
		}
		return DeviceSet{}, err
	}
	share := DeviceSet{GPUs: inventory.Usable(presentIn(added, host.GPUs)), MPS: AllocateResponseFromSpec(added).mps()}
	for _, device := range added.Linux.Devices {
		node := inventory.DeviceNode{Path: device.Path, Major: uint32(device.Major), Minor: uint32(device.Minor)}
		switch {
		case device.Type != "c" || slices.ContainsFunc(share.GPUs, func(gpu inventory.GPU) bool { return slices.ContainsFunc(gpu.Nodes(), sameDevice(node)) }):
		case inventory.IsGPU(device.Major, device.Minor):
			return DeviceSet{}, fmt.Errorf("the driver lists no GPU behind %s", device.Path)
		case node.Major == host.CapsMajor || node.Major == host.ChannelMajor:
			share.Nodes = append(share.Nodes, node)
		}
	}
	return share, nil
}

// presentIn returns those of the GPUs whose nodes are all in the spec.
func presentIn(spec *specs.Spec, gpus []inventory.GPU) []inventory.GPU {
	return slices.DeleteFunc(slices.Clone(gpus), func(gpu inventory.GPU) bool {
		return slices.ContainsFunc(gpu.Nodes(), func(node inventory.DeviceNode) bool { return !hasNode(spec, node) })
	})
}

func hasNode(spec *specs.Spec, node inventory.DeviceNode) bool {
	return slices.ContainsFunc(spec.Linux.Devices, func(d specs.LinuxDevice) bool {
		return d.Type == "c" && d.Major == int64(node.Major) && d.Minor == int64(node.Minor)
	})
}

func sameDevice(a inventory.DeviceNode) func(inventory.DeviceNode) bool {
	return func(b inventory.DeviceNode) bool { return a.Major == b.Major && a.Minor == b.Minor }
}
