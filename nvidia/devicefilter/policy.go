// Package devicefilter makes the kernel refuse to open other workloads' GPUs in a
// cgroup and everywhere below it.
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
	// capabilityMinors is how many the nvidia-caps driver registers.
	capabilityMinors = 8192
	// drmMinors is how many the kernel uses before a host's 65th card.
	drmMinors = 256

	everyMinor = math.MaxInt32
)

// Policy says which character devices the fence decides, and which of those
// it lets through. It leaves all other devices as they were.
type Policy struct {
	restricted []minorRange
	granted    []device
}

type device struct{ major, minor uint32 }

// minorRange is the minors from 0 to last.
type minorRange struct {
	major, last uint32
	// A device can have those that are listed, or else the first count.
	count  uint32
	listed []uint32
}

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

// For returns the policy that allows, of all that leads to the host's GPUs, only
// the given GPUs and further nodes. It guards every minor that such a device
// can have, and so covers those that appear later.
func For(host inventory.Host, gpus []inventory.GPU, further []inventory.DeviceNode) Policy {
	p := Policy{restricted: []minorRange{{inventory.Major, inventory.LastGPUMinor, inventory.LastGPUMinor + 1, nil}}}
	if host.CapsMajor != 0 {
		p.restricted = append(p.restricted, minorRange{host.CapsMajor, everyMinor, capabilityMinors, host.Capabilities})
	}
	if host.ChannelMajor != 0 {
		p.restricted = append(p.restricted, minorRange{host.ChannelMajor, everyMinor, host.Channels, nil})
	}
	allowed := slices.Concat(further, host.DRMOf(gpus...))
	for _, gpu := range gpus {
		allowed = append(allowed, gpu.Nodes()...)
	}
	if len(host.GPUs) > 0 {
		drm, nvidias := minorRange{inventory.DRMMajor, everyMinor, drmMinors, nil}, host.DRMOf(host.GPUs...)
		for _, node := range host.DRM {
			drm.count = max(drm.count, node.Minor+1)
			if !slices.Contains(nvidias, node.DeviceNode) {
				allowed = append(allowed, node.DeviceNode)
			}
		}
		p.restricted = append(p.restricted, drm)
	}
	for _, node := range allowed {
		if p.Denies(node.Major, node.Minor) {
			p.granted = append(p.granted, device{node.Major, node.Minor})
		}
	}
	return p
}

// Denies reports whether the fence refuses to open a character device.
func (p Policy) Denies(major, minor uint32) bool {
	return !slices.Contains(p.granted, device{major, minor}) &&
		slices.ContainsFunc(p.restricted, func(r minorRange) bool { return r.major == major && minor <= r.last })
}

// Equal reports whether two policies are the same.
func (p Policy) Equal(other Policy) bool { return reflect.DeepEqual(p, other) }

// Apply sets the policy on a cgroup, in place of any that it had before. The
// fence needs no clean-up: it goes when the cgroup does.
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
