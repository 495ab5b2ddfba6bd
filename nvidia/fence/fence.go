// Package fence makes the kernel refuse to open other workloads' GPUs in a
// cgroup and everywhere below it.
package fence

import (
	"fmt"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Policy says which character devices the fence decides, and which of those
// it lets through. It leaves all other devices as they were.
type Policy struct {
	guarded []minorRange
	granted []device
}

type device struct{ major, minor uint32 }

type minorRange struct{ major, first, last uint32 }

// Granting returns the policy that allows the given GPUs alone. It guards
// every minor that a GPU can have, and so covers GPUs that appear later.
func Granting(gpus []inventory.GPU) Policy {
	policy := Policy{guarded: []minorRange{{major: inventory.Major, last: inventory.LastGPUMinor}}}
	for _, gpu := range gpus {
		policy.granted = append(policy.granted, device{inventory.Major, gpu.Minor})
	}
	return policy
}

// Equal reports whether two policies are the same.
func (p Policy) Equal(other Policy) bool {
	return slices.Equal(p.guarded, other.guarded) && slices.Equal(p.granted, other.granted)
}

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
