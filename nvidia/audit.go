package nvidia

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nested"
)

// maxNodesInFinding keeps a finding readable on a host with hundreds of nodes.
const maxNodesInFinding = 24

// auditFinding says what the fence would take from a container, if anything.
func auditFinding(c CreateOptions, host inventory.Host, share allocation.DeviceSet, policy devicefilter.Policy) string {
	var found []string
	all, own := len(inventory.BusIDs(host.GPUs)), len(inventory.BusIDs(share.GPUs))
	if nested.Privileged(c.Spec) && own < all {
		found = append(found, fmt.Sprintf("deny this privileged container %d of the node's %d GPUs", all-own, all))
	}
	if denied := deniedNodes(c.Spec, policy); len(denied) > maxNodesInFinding {
		found = append(found, fmt.Sprintf("take away %s and %d more", strings.Join(denied[:maxNodesInFinding], ", "), len(denied)-maxNodesInFinding))
	} else if len(denied) > 0 {
		found = append(found, "take away "+strings.Join(denied, ", "))
	}
	requested := inject.RequestedDevices(c.Spec.Process)
	if inject.IsNVIDIARuntime(c.Runtime) && requestsOtherGPUs(requested, host, share) {
		found = append(found, fmt.Sprintf("not honour NVIDIA_VISIBLE_DEVICES=%.200q", strings.Join(requested, ",")))
	}
	if len(found) == 0 {
		return ""
	}
	return "the fence would " + strings.Join(found, "; ")
}

func deniedNodes(spec *specs.Spec, policy devicefilter.Policy) (paths []string) {
	for _, device := range spec.Linux.Devices {
		if device.Type == "c" && policy.Denies(uint32(device.Major), uint32(device.Minor)) {
			paths = append(paths, device.Path)
		}
	}
	slices.Sort(paths)
	return paths
}

// requestsOtherGPUs passes over what names no GPU, such as "void".
func requestsOtherGPUs(requested []string, host inventory.Host, share allocation.DeviceSet) bool {
	return slices.ContainsFunc(requested, func(name string) bool {
		asked, _ := allocation.ResolveStandaloneGrant("", []string{name}, host)
		return slices.ContainsFunc(asked.PodGPUs(), func(gpu inventory.GPU) bool { return !slices.Contains(share.GPUs, gpu) })
	})
}

func (g *Fence) reportFinding(ctx context.Context, container, finding string) {
	log.G(ctx).Warn("audit: " + finding)
	g.host.Record(journal.Entry{Kind: journal.KindAudit, Pod: g.owner.Pod, Container: container, Message: "audit: " + finding})
}
