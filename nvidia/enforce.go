package nvidia

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
)

// fencedGroup is a cgroup on which the fence sets its device policy.
type fencedGroup struct {
	cgroup.Group

	// policy is the policy that was last applied to the cgroup.
	policy devicefilter.Policy
	// childCgroup is the path of the container cgroup for which this entry was added. As long as
	// that cgroup exists, the policy is still in place: systemd resets the v1 rules only of a
	// cgroup that has no children. If the policy is set on a container's own cgroup,
	// childCgroup is equal to Path.
	childCgroup string
}

// isPodCgroup reports whether the cgroup is a pod's cgroup, and not a container's own cgroup.
func (g fencedGroup) isPodCgroup() bool { return g.Path != g.childCgroup }

// enforce sets the device policy on the cgroup of a container's pod. If the pod has no cgroup,
// enforce sets the policy on the container's own cgroup. If containerGroup is nil, because the
// container's cgroup is not known, enforce only checks that the pod's cgroup is already fenced.
func (f *Fence) enforce(containerGroup *cgroup.Group) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.config.Mode != config.Enforce {
		return nil
	}

	f.forgetRemovedCgroupsLocked()
	if containerGroup == nil {
		if !slices.ContainsFunc(f.fenced, fencedGroup.isPodCgroup) {
			return errors.New("the container has no cgroup to fence before it starts")
		}
		return nil
	}

	group, hasPodCgroup := containerGroup.PodParent(f.owner.Pod.UID)
	if !hasPodCgroup {
		// The parent cgroup is shared with other workloads, so it must not be fenced.
		group = *containerGroup
		if err := devicefilter.Pin(group); err != nil {
			return err
		}
	}
	alreadyFenced := slices.ContainsFunc(f.fenced, func(g fencedGroup) bool { return g.Group == group })
	if !alreadyFenced {
		f.fenced = append(f.fenced, fencedGroup{Group: group, childCgroup: containerGroup.Path})
	}
	return f.applyPolicyLocked()
}

// forgetRemovedCgroupsLocked drops the entries whose childCgroup no longer exists. Their
// rules may have been reset, so the next call of enforce writes the rules again.
func (f *Fence) forgetRemovedCgroupsLocked() {
	f.fenced = slices.DeleteFunc(f.fenced, func(g fencedGroup) bool {
		_, err := os.Stat(g.childCgroup)
		return err != nil
	})
}

// applyPolicyLocked sets the pod's current policy on each fenced cgroup that does not have it yet.
func (f *Fence) applyPolicyLocked() error {
	policy := f.policyForLocked(f.grant.PodDevices())
	for i := range f.fenced {
		group := &f.fenced[i]
		if group.policy.Equal(policy) {
			continue
		}
		if err := policy.Apply(group.Group); err != nil {
			return err
		}
		group.policy = policy
	}
	return nil
}

// RefreshDevices updates the fence after the host's devices have changed, for example
// because the driver was loaded after the pod started.
func (f *Fence) RefreshDevices(ctx context.Context) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.config.Mode != config.Enforce {
		return nil
	}
	return f.refreshLocked(ctx)
}
