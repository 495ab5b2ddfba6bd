package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// startServices enables the agent, and the gate if Reserve is enabled. It also starts them if systemd is running.
func (a *applier) startServices(ctx context.Context) error {
	offline := a.plan.layout.Offline
	if !a.systemdRunning && !offline {
		return errors.New("systemd is not running, so nothing would keep the gate running; " +
			"set the node up by hand, as the manual shows")
	}

	withGate := a.plan.opts.enables(Reserve)
	units := []string{paths.AgentUnit}
	if withGate {
		units = []string{paths.GateSocketUnit, paths.GateUnit, paths.AgentUnit}
	}
	if err := a.enableUnits(ctx, units); err != nil {
		return err
	}
	if !a.systemdRunning {
		return nil
	}

	for _, unit := range units {
		if err := a.startUnit(ctx, unit); err != nil {
			return err
		}
	}
	if offline || !withGate {
		return nil
	}
	return waitFor(ctx, a.Timeout, checkGateServing)
}

// enableUnits enables the units that are not enabled yet.
func (a *applier) enableUnits(ctx context.Context, units []string) error {
	var disabled []string
	for _, unit := range units {
		if !isEnabled(ctx, unit) {
			disabled = append(disabled, unit)
		}
	}
	if len(disabled) == 0 {
		return nil
	}

	if err := runSystemctl(ctx, append([]string{"enable"}, disabled...)...); err != nil {
		return fmt.Errorf("%w; install the units from the package or the tarball", err)
	}
	a.onRollback(func(ctx context.Context) error {
		return runSystemctl(ctx, append([]string{"disable"}, disabled...)...)
	})
	a.plan.addDone("enabled %s", strings.Join(disabled, ", "))
	return nil
}

// startUnit starts one of gpuguard's units. A unit that is already active may be restarted instead.
func (a *applier) startUnit(ctx context.Context, unit string) error {
	if isActive(ctx, unit) {
		return a.restartIfConfigChanged(ctx, unit)
	}

	a.onRollback(func(ctx context.Context) error {
		return runSystemctl(ctx, "stop", unit)
	})
	a.plan.addDone("started %s", unit)
	// During a first boot, the services wait for containerd, which may wait for the script that runs the
	// installer. Waiting for the services could deadlock, and kubelet needs only the gate's socket.
	if a.plan.layout.Offline && unit != paths.GateSocketUnit {
		return runSystemctl(ctx, "start", "--no-block", unit)
	}
	return runSystemctl(ctx, "start", unit)
}

// restartIfConfigChanged restarts a running service if a setting changed that it reads only at startup.
func (a *applier) restartIfConfigChanged(ctx context.Context, unit string) error {
	if !a.plan.servicesNeedRestart || unit == paths.GateSocketUnit {
		return nil
	}
	if !a.Restart {
		a.plan.addToDo("restart %s", unit)
		return nil
	}

	restart := func(ctx context.Context) error {
		return runSystemctl(ctx, "restart", unit)
	}
	// A rollback must restart the service after it has restored the old config. Index 0 runs last.
	a.rollbackSteps = slices.Insert(a.rollbackSteps, 0, restart)
	a.plan.addDone("restarted %s", unit)
	return restart(ctx)
}

// stopUnusedServices disables and stops the gate if Reserve is off, and the agent too in an uninstall.
// It stops nothing while the running kubelet still needs the gate.
func (a *applier) stopUnusedServices(ctx context.Context) error {
	if a.plan.opts.enables(Reserve) {
		return nil
	}

	// With --offline, the edited files may not belong to the running kubelet, so check that kubelet too.
	if a.plan.layout.Offline && a.systemdRunning {
		if err := a.plan.checkKubeletConfigActive(ctx, true); errors.Is(err, errStaleConfig) {
			a.restartPending[PartKubelet] = true
		}
	}
	if a.restartPending[PartKubelet] {
		a.plan.addToDo("run this again once kubelet has restarted: until then it needs the gate")
		return nil
	}

	units := []string{paths.GateSocketUnit, paths.GateUnit}
	if a.plan.opts.Remove {
		units = append(units, paths.AgentUnit)
	}
	for _, unit := range units {
		if err := a.disableAndStopUnit(ctx, unit); err != nil {
			return err
		}
	}
	return nil
}

func (a *applier) disableAndStopUnit(ctx context.Context, unit string) error {
	enabled := isEnabled(ctx, unit)
	active := a.systemdRunning && isActive(ctx, unit)

	if enabled {
		if err := runSystemctl(ctx, "disable", unit); err != nil {
			return err
		}
		a.plan.addDone("disabled %s", unit)
	}
	if active {
		if err := runSystemctl(ctx, "stop", unit); err != nil {
			return err
		}
		a.plan.addDone("stopped %s", unit)
	}
	return nil
}
