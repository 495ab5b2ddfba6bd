package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/procfs"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// allDaemons are the parts that read their config only when they start.
var allDaemons = []Part{PartContainerd, PartKubelet}

// managedProcess returns the process of a daemon that the plan may have to restart. It returns 0 if the
// daemon is not running, or if it is a kubelet that neither this plan nor an earlier run has configured.
func (p *Plan) managedProcess(daemon Part) procfs.Process {
	switch {
	case daemon == PartContainerd:
		return p.layout.Containerd.Process
	case p.gateConfigured || p.record.hasFilesOf(PartKubelet):
		return p.layout.Kubelet.Process
	default:
		return 0
	}
}

// needsRestart reports whether a running daemon has a config that differs from the draft.
// A daemon that does not respond is never a reason for a restart.
func (p *Plan) needsRestart(ctx context.Context, daemon Part) (bool, error) {
	if p.managedProcess(daemon) == 0 {
		return false, nil
	}
	if daemon == PartKubelet && p.gateConfigured != socket.IsGate(p.layout.Kubelet.ImageEndpoint) {
		return true, nil
	}

	err := p.checkConfigActive(ctx, daemon, false)
	switch {
	case errors.Is(err, errStaleConfig):
		return true, nil
	case daemon == PartContainerd && p.handler == nil:
		// The query fails if CRI is disabled. containerd then has no handler, which is the wanted state.
		return false, nil
	case p.layout.Offline:
		// The daemon may still be starting, and will then read the current files.
		return false, nil
	default:
		return false, err
	}
}

// findUnits finds the systemd service of each daemon that may be restarted.
func (a *applier) findUnits(ctx context.Context) error {
	if !a.Restart {
		return nil
	}
	for _, daemon := range allDaemons {
		process := a.plan.managedProcess(daemon)
		if process == 0 {
			continue
		}
		unit, err := findUnit(ctx, process)
		if err != nil {
			return err
		}
		a.units[daemon] = unit
	}
	return nil
}

// checkContainerdRestartIsSafe returns an error if containerd will be restarted, and systemd would then
// kill the shims too. The shims run in containerd's cgroup, so the unit's KillMode decides that.
func (a *applier) checkContainerdRestartIsSafe(ctx context.Context) error {
	needed, err := a.plan.needsRestart(ctx, PartContainerd)
	if err != nil {
		return err
	}
	unit := a.units[PartContainerd]
	if unit == "" || !needed {
		return nil
	}

	killMode, err := systemctlOutput(ctx, "show", "--value", "--property=KillMode", unit)
	if err != nil {
		return err
	}
	if killMode != "process" && killMode != "none" {
		return fmt.Errorf("%s has KillMode=%s, so a restart would end every pod; "+
			"give it KillMode=process, or leave out --restart", unit, killMode)
	}
	return nil
}

// updateDaemons updates containerd and kubelet. Kubelet is last if Reserve is enabled, and first otherwise.
func (a *applier) updateDaemons(ctx context.Context) error {
	// In a distribution such as k3s, one service runs both daemons.
	if unit := a.units[PartKubelet]; unit != "" && unit == a.units[PartContainerd] {
		return a.updateUnit(ctx, PartContainerd, PartKubelet)
	}

	order := []Part{PartContainerd, PartKubelet}
	if !a.plan.opts.enables(Reserve) {
		slices.Reverse(order)
	}
	for _, daemon := range order {
		if err := a.updateUnit(ctx, daemon); err != nil {
			return err
		}
	}
	return nil
}

// updateUnit writes the files of daemons that share one systemd service. It then restarts the service
// if any of the daemons runs with a different config.
func (a *applier) updateUnit(ctx context.Context, daemons ...Part) error {
	unit := a.units[daemons[0]]
	checkResponding := func(ctx context.Context) error {
		return a.plan.checkResponding(ctx, daemons)
	}
	var (
		staleDaemons []Part
		restarted    bool
	)

	// This is registered before the writes, so that a rollback restores the files and then restarts.
	a.onRollback(func(ctx context.Context) error {
		if !restarted {
			return nil
		}
		// Restart the service even if a file could not be reverted.
		revertErr := a.revertUntestedEdits(staleDaemons)
		restartErr := a.restartAndWait(ctx, unit, checkResponding)
		return cmp.Or(revertErr, restartErr)
	})
	if err := a.writeFiles(daemons...); err != nil {
		return err
	}

	for _, daemon := range daemons {
		stale, err := a.plan.needsRestart(ctx, daemon)
		if err != nil {
			return err
		}
		if stale {
			staleDaemons = append(staleDaemons, daemon)
		}
	}
	if len(staleDaemons) == 0 {
		return nil
	}
	if !a.Restart {
		a.restartPending[staleDaemons[0]] = true
		a.plan.addToDo("restart %s, or run this again with --restart", staleDaemons[0])
		return nil
	}

	restarted = true
	return a.restartAndWait(ctx, unit, func(ctx context.Context) error {
		if err := checkResponding(ctx); err != nil {
			return err
		}
		for _, daemon := range staleDaemons {
			if err := a.plan.checkConfigActive(ctx, daemon, true); err != nil {
				return err
			}
		}
		return nil
	})
}

// revertUntestedEdits removes the lines that an earlier run wrote without --restart. The daemons have
// never run with those lines, so the lines may be the reason why the restart failed.
// It tries every file, and returns the first error.
func (a *applier) revertUntestedEdits(daemons []Part) error {
	var firstErr error
	for _, path := range a.plan.reverted.changedPaths(daemons...) {
		e := a.plan.draft[path]
		// This run wrote the file, so the file has its own rollback step.
		if e.changed() {
			continue
		}
		// Running containers need the handler when containerd restarts.
		if e.part == PartContainerd && len(containerd.RunningShimIDs()) > 0 {
			continue
		}
		err := replaceFile(path, e.before, a.plan.reverted[path].after)
		if firstErr == nil {
			firstErr = err
		}
	}
	return firstErr
}

// restartAndWait restarts a service, and waits until checkReady returns nil.
// The restart and the wait each have the whole timeout.
func (a *applier) restartAndWait(ctx context.Context, unit string, checkReady func(context.Context) error) error {
	// systemd refuses to start a service that has failed too often.
	_ = runSystemctl(ctx, "reset-failed", unit)

	restartCtx, cancel := context.WithTimeout(ctx, a.Timeout)
	defer cancel()
	err := runSystemctl(restartCtx, "restart", unit)
	if err == nil {
		err = waitFor(ctx, a.Timeout, checkReady)
	}
	if err != nil {
		return fmt.Errorf("restart %s (see journalctl -u %[1]s): %w", unit, err)
	}

	a.plan.addDone("restarted %s", unit)
	return nil
}
