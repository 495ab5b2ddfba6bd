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
func (r *applier) startServices(ctx context.Context) error {
	units := []string{paths.AgentUnit}
	if r.opts.enables(Reserve) {
		units = []string{paths.GateSocketUnit, paths.GateUnit, paths.AgentUnit}
	}
	if !r.systemdRunning && !r.layout.Offline {
		return errors.New("systemd is not running, so nothing would keep the gate up; set the node up by hand, as the manual shows")
	}
	if disabled := slices.DeleteFunc(slices.Clone(units), func(unit string) bool { return isEnabled(ctx, unit) }); len(disabled) > 0 {
		if err := runSystemctl(ctx, append([]string{"enable"}, disabled...)...); err != nil {
			return fmt.Errorf("%w; the package or the tarball brings the units", err)
		}
		r.onFailure(func(ctx context.Context) error { return runSystemctl(ctx, append([]string{"disable"}, disabled...)...) })
		r.did("enabled %s", strings.Join(disabled, ", "))
	}
	if !r.systemdRunning {
		return nil
	}
	for _, unit := range units {
		if err := r.startService(ctx, unit); err != nil {
			return err
		}
	}
	if r.layout.Offline || !r.opts.enables(Reserve) {
		return nil
	}
	return waitFor(ctx, r.Timeout, checkGateServing)
}

func (r *applier) startService(ctx context.Context, unit string) error {
	if isActive(ctx, unit) {
		return r.restartIfConfigChanged(ctx, unit)
	}
	r.onFailure(func(ctx context.Context) error { return runSystemctl(ctx, "stop", unit) })
	r.did("started %s", unit)
	// In a first boot the services wait for containerd, which may wait for this script. Kubelet needs only the socket.
	if r.layout.Offline && unit != paths.GateSocketUnit {
		return runSystemctl(ctx, "start", "--no-block", unit)
	}
	return runSystemctl(ctx, "start", unit)
}

// restartIfConfigChanged has a running service take up the settings that it reads only at its start.
func (r *applier) restartIfConfigChanged(ctx context.Context, unit string) error {
	if !r.servicesNeedRestart || unit == paths.GateSocketUnit {
		return nil
	}
	if !r.Restart {
		r.todo("restart %s", unit)
		return nil
	}
	restart := func(ctx context.Context) error { return runSystemctl(ctx, "restart", unit) }
	// Last of all in a roll-back, once its old settings are back.
	r.rollbackSteps = slices.Insert(r.rollbackSteps, 0, restart)
	r.did("restarted %s", unit)
	return restart(ctx)
}

// stopUnusedServices ends those that are not wanted, unless kubelet still needs the gate.
func (r *applier) stopUnusedServices(ctx context.Context) error {
	if r.opts.enables(Reserve) {
		return nil
	}
	// With --offline the running kubelet may not be the one whose files were edited.
	if r.layout.Offline && r.systemdRunning && errors.Is(r.checkKubeletConfigActive(ctx, true), errStaleConfig) {
		r.restartPending[PartKubelet] = true
	}
	if r.restartPending[PartKubelet] {
		r.todo("run this again once kubelet has restarted: until then it needs the gate")
		return nil
	}
	units := []string{paths.GateSocketUnit, paths.GateUnit}
	if r.opts.Remove {
		units = append(units, paths.AgentUnit)
	}
	for _, unit := range units {
		for _, step := range []struct {
			verb, done string
			needed     bool
		}{{"disable", "disabled", isEnabled(ctx, unit)}, {"stop", "stopped", r.systemdRunning && isActive(ctx, unit)}} {
			if !step.needed {
				continue
			}
			if err := runSystemctl(ctx, step.verb, unit); err != nil {
				return err
			}
			r.did("%s %s", step.done, unit)
		}
	}
	return nil
}
