package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// startServices enables the agent and the gate, and starts them where systemd runs.
func (r *run) startServices(ctx context.Context) error {
	units := []string{paths.AgentUnit}
	if r.wish.has(Reserve) {
		units = []string{paths.GateSocketUnit, paths.GateUnit, paths.AgentUnit}
	}
	if !r.booted && !r.site.Offline {
		return errors.New("systemd is not running, so nothing would keep the gate up; set the node up by hand, as the manual shows")
	}
	if disabled := slices.DeleteFunc(slices.Clone(units), func(unit string) bool { return isEnabled(ctx, unit) }); len(disabled) > 0 {
		if err := tellSystemd(ctx, append([]string{"enable"}, disabled...)...); err != nil {
			return fmt.Errorf("%w; the package or the tarball brings the units", err)
		}
		r.onFailure(func(ctx context.Context) error { return tellSystemd(ctx, append([]string{"disable"}, disabled...)...) })
		r.did("enabled %s", strings.Join(disabled, ", "))
	}
	if !r.booted {
		return nil
	}
	for _, unit := range units {
		if err := r.startService(ctx, unit); err != nil {
			return err
		}
	}
	if r.site.Offline || !r.wish.has(Reserve) {
		return nil
	}
	return await(ctx, r.Timeout, gateServes)
}

func (r *run) startService(ctx context.Context, unit string) error {
	if isActive(ctx, unit) {
		return r.moveService(ctx, unit)
	}
	r.onFailure(func(ctx context.Context) error { return tellSystemd(ctx, "stop", unit) })
	r.did("started %s", unit)
	// In a first boot the services wait for containerd, which may wait for this script. Kubelet needs only the socket.
	if r.site.Offline && unit != paths.GateSocketUnit {
		return tellSystemd(ctx, "start", "--no-block", unit)
	}
	return tellSystemd(ctx, "start", unit)
}

// moveService has a running service take up the settings that it reads only at its start.
func (r *run) moveService(ctx context.Context, unit string) error {
	if !r.servicesMove || unit == paths.GateSocketUnit {
		return nil
	}
	if !r.Restart {
		r.todo("restart %s", unit)
		return nil
	}
	restart := func(ctx context.Context) error { return tellSystemd(ctx, "restart", unit) }
	// Last of all in a roll-back, once its old settings are back.
	r.undo = slices.Insert(r.undo, 0, restart)
	r.did("restarted %s", unit)
	return restart(ctx)
}

// retireServices ends those that are not wanted, unless kubelet still needs the gate.
func (r *run) retireServices(ctx context.Context) error {
	if r.wish.has(Reserve) {
		return nil
	}
	// With --offline the running kubelet may not be the one whose files were edited.
	if r.site.Offline && r.booted && errors.Is(r.kubeletFollows(ctx, true), errBehind) {
		r.stale[PartKubelet] = true
	}
	if r.stale[PartKubelet] {
		r.todo("run this again once kubelet has restarted: until then it needs the gate")
		return nil
	}
	units := []string{paths.GateSocketUnit, paths.GateUnit}
	if r.wish.Remove {
		units = append(units, paths.AgentUnit)
	}
	for _, unit := range units {
		for _, step := range []struct {
			verb, done string
			needed     bool
		}{{"disable", "disabled", isEnabled(ctx, unit)}, {"stop", "stopped", r.booted && isActive(ctx, unit)}} {
			if !step.needed {
				continue
			}
			if err := tellSystemd(ctx, step.verb, unit); err != nil {
				return err
			}
			r.did("%s %s", step.done, unit)
		}
	}
	return nil
}
