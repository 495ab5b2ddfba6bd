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

// fencedGroup is a cgroup that has a policy set on it.
type fencedGroup struct {
	cgroup.Group

	policy devicefilter.Policy
	// childCgroup is a cgroup that, for as long as it exists, shows that the policy is
	// still in place: systemd resets the v1 rules only of a group without children.
	childCgroup string
}

// enforce fences the pod of the container with the given cgroup, if that is known.
func (g *Fence) enforce(container *cgroup.Group) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.config.Mode != config.Enforce {
		return nil
	}
	g.forgetRemovedCgroupsLocked()
	if container == nil {
		if !slices.ContainsFunc(g.fenced, func(f fencedGroup) bool { return f.Path != f.childCgroup }) {
			return errors.New("the container has no cgroup to fence before it starts")
		}
		return nil
	}
	group, ofPod := container.PodParent(g.owner.Pod.UID)
	if !ofPod {
		// The parent is shared with other workloads.
		group = *container
		if err := devicefilter.Pin(group); err != nil {
			return err
		}
	}
	if !slices.ContainsFunc(g.fenced, func(f fencedGroup) bool { return f.Group == group }) {
		g.fenced = append(g.fenced, fencedGroup{Group: group, childCgroup: container.Path})
	}
	return g.applyPolicyLocked()
}

func (g *Fence) forgetRemovedCgroupsLocked() {
	g.fenced = slices.DeleteFunc(g.fenced, func(f fencedGroup) bool {
		_, err := os.Stat(f.childCgroup)
		return err != nil
	})
}

// applyPolicyLocked sets the pod's policy wherever another is in place, or none.
func (g *Fence) applyPolicyLocked() error {
	policy := g.policyForLocked(g.grant.PodDevices())
	for i := range g.fenced {
		if group := &g.fenced[i]; !group.policy.Equal(policy) {
			if err := policy.Apply(group.Group); err != nil {
				return err
			}
			group.policy = policy
		}
	}
	return nil
}

// RefreshDevices brings the fence up to date with the host's devices, such as those of
// a driver that was loaded after the pod began.
func (g *Fence) RefreshDevices(ctx context.Context) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.config.Mode != config.Enforce {
		return nil
	}
	return g.refreshLocked(ctx)
}
