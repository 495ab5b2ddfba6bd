// Package devicefilter makes the kernel refuse to open other workloads' GPUs in a
// cgroup and in all its descendants.
package devicefilter

import (
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	// capabilityMinors is the number of minors that the nvidia-caps driver registers.
	capabilityMinors = 8192
	// drmMinors is the number of minors that the kernel uses for the DRM nodes of up to 64 cards.
	drmMinors = 256

	// everyMinor, as the last minor of a range, makes the range cover a whole major.
	everyMinor = math.MaxInt32
)

// Policy lists the character devices that the fence restricts, and the exceptions that it grants.
// The policy has no effect on any other device.
type Policy struct {
	restricted []minorRange
	granted    []device
}

type device struct{ major, minor uint32 }

// minorRange is the minors from 0 to last of one major.
type minorRange struct {
	major uint32
	last  uint32
	// listed and count say which minors a real device can have, because cgroup v1 needs a rule
	// for each of them. They are the minors in listed or, if listed is nil, 0 to count-1.
	listed []uint32
	count  uint32
}

// possibleMinors returns the minors in the range that a real device can have.
func (r minorRange) possibleMinors() []uint32 {
	if r.listed != nil {
		return r.listed
	}
	minors := make([]uint32, r.count)
	for minor := range r.count {
		minors[minor] = minor
	}
	return minors
}

// For returns a policy that denies every device node that gives access to the host's GPUs, except
// for the nodes of the given GPUs and extraNodes. The policy restricts every minor that such a
// node can have, so it also covers nodes that appear later.
func For(host inventory.Host, gpus []inventory.GPU, extraNodes []inventory.DeviceNode) Policy {
	p := Policy{restricted: restrictedRanges(host)}

	allowed := slices.Concat(extraNodes, host.DRMNodesOf(gpus...))
	for _, gpu := range gpus {
		allowed = append(allowed, gpu.Nodes()...)
	}
	// All vendors share the DRM major, so the nodes of other vendors' cards must be allowed.
	nvidiaDRM := host.DRMNodesOf(host.GPUs...)
	for _, node := range host.DRM {
		if !slices.Contains(nvidiaDRM, node.DeviceNode) {
			allowed = append(allowed, node.DeviceNode)
		}
	}

	for _, node := range allowed {
		if p.Denies(node.Major, node.Minor) {
			p.granted = append(p.granted, device{major: node.Major, minor: node.Minor})
		}
	}
	return p
}

// restrictedRanges returns the device numbers of GPUs, MIG capabilities, IMEX channels and DRM nodes.
func restrictedRanges(host inventory.Host) []minorRange {
	ranges := []minorRange{{major: inventory.Major, last: inventory.LastGPUMinor, count: inventory.LastGPUMinor + 1}}
	if host.CapsMajor != 0 {
		ranges = append(ranges, minorRange{
			major:  host.CapsMajor,
			last:   everyMinor,
			listed: host.Capabilities,
			count:  capabilityMinors,
		})
	}
	if host.ChannelMajor != 0 {
		ranges = append(ranges, minorRange{major: host.ChannelMajor, last: everyMinor, count: host.Channels})
	}
	if len(host.GPUs) > 0 {
		drm := minorRange{major: inventory.DRMMajor, last: everyMinor, count: drmMinors}
		for _, node := range host.DRM {
			drm.count = max(drm.count, node.Minor+1)
		}
		ranges = append(ranges, drm)
	}
	return ranges
}

// Denies reports whether the policy forbids opening a character device.
func (p Policy) Denies(major, minor uint32) bool {
	if slices.Contains(p.granted, device{major: major, minor: minor}) {
		return false
	}
	return slices.ContainsFunc(p.restricted, func(r minorRange) bool { return r.major == major && minor <= r.last })
}

// Equal reports whether two policies are the same.
func (p Policy) Equal(other Policy) bool { return reflect.DeepEqual(p, other) }

// Apply sets the policy on a cgroup, and replaces any earlier policy. No clean-up
// is needed: the kernel removes the rules together with the cgroup.
func (p Policy) Apply(group cgroup.Group) error {
	apply := p.applyV1
	if group.Unified {
		apply = p.applyV2
	}
	if err := apply(group.Path); err != nil {
		return fmt.Errorf("fence cgroup %s: %w", group.Path, err)
	}
	return nil
}
