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

// maxNodesInFinding limits how many device nodes a finding names, because a host can have hundreds.
const maxNodesInFinding = 24

// auditFinding describes what the fence would deny a container in enforce mode.
// It returns "" if the fence would deny nothing.
func auditFinding(opts CreateOptions, host inventory.Host, granted allocation.DeviceSet, policy devicefilter.Policy) string {
	var actions []string

	hostGPUs := len(inventory.BusIDs(host.GPUs))
	deniedGPUs := hostGPUs - len(inventory.BusIDs(granted.GPUs))
	if nested.Privileged(opts.Spec) && deniedGPUs > 0 {
		actions = append(actions, fmt.Sprintf("deny this privileged container %d of the node's %d GPUs", deniedGPUs, hostGPUs))
	}

	denied := deniedNodes(opts.Spec, policy)
	if len(denied) > maxNodesInFinding {
		named := strings.Join(denied[:maxNodesInFinding], ", ")
		actions = append(actions, fmt.Sprintf("take away %s and %d more", named, len(denied)-maxNodesInFinding))
	} else if len(denied) > 0 {
		actions = append(actions, "take away "+strings.Join(denied, ", "))
	}

	requested := inject.RequestedDevices(opts.Spec.Process)
	if inject.IsNVIDIARuntime(opts.Runtime) && requestsOtherGPUs(requested, host, granted) {
		actions = append(actions, fmt.Sprintf("not honour NVIDIA_VISIBLE_DEVICES=%.200q", strings.Join(requested, ",")))
	}

	if len(actions) == 0 {
		return ""
	}
	return "the fence would " + strings.Join(actions, "; ")
}

// deniedNodes returns the sorted paths of the spec's device nodes that the policy denies.
func deniedNodes(spec *specs.Spec, policy devicefilter.Policy) (paths []string) {
	for _, device := range spec.Linux.Devices {
		if device.Type == "c" && policy.Denies(uint32(device.Major), uint32(device.Minor)) {
			paths = append(paths, device.Path)
		}
	}
	slices.Sort(paths)
	return paths
}

// requestsOtherGPUs reports whether the entries of NVIDIA_VISIBLE_DEVICES name a GPU that is not
// granted. It ignores entries that name no GPU, such as "void".
func requestsOtherGPUs(requested []string, host inventory.Host, granted allocation.DeviceSet) bool {
	for _, name := range requested {
		resolved, _ := allocation.ResolveStandaloneGrant("", []string{name}, host)
		for _, gpu := range resolved.PodGPUs() {
			if !slices.Contains(granted.GPUs, gpu) {
				return true
			}
		}
	}
	return false
}

// reportFinding writes a finding of audit mode to the log and the journal.
func (f *Fence) reportFinding(ctx context.Context, container, finding string) {
	message := "audit: " + finding
	log.G(ctx).Warn(message)
	f.host.Record(journal.Entry{Kind: journal.KindAudit, Pod: f.owner.Pod, Container: container, Message: message})
}
