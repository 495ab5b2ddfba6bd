package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// ApplyOptions configures [Plan.Apply].
type ApplyOptions struct {
	// Restart allows restarts of containerd, kubelet and gpuguard's services.
	Restart bool
	// Timeout is how long each daemon may take to become ready after a restart.
	Timeout time.Duration
}

// step is one action of [Plan.Apply], or of its rollback.
type step func(context.Context) error

// applier holds the state of one call of [Plan.Apply].
type applier struct {
	ApplyOptions

	// plan is the plan to apply. The applier adds to its report and to its record.
	plan *Plan
	// systemdRunning is set if units can be started. Otherwise they can only be enabled.
	systemdRunning bool
	// units has the systemd service of each daemon that may be restarted.
	units map[Part]string
	// restartPending marks the daemons that keep their old config until the operator restarts them.
	restartPending map[Part]bool
	// rollbackSteps revert the changes made so far. A rollback runs them from last to first.
	rollbackSteps []step
}

// Apply writes the planned files and updates the services. If that fails, it rolls the changes back.
// The clean-up that follows, such as stopping unused services, is not rolled back.
//
// Kubelet cannot start if its image service is unreachable. So an install starts the gate before it
// configures kubelet, and an uninstall reconfigures kubelet before it stops the gate.
func (p *Plan) Apply(ctx context.Context, opts ApplyOptions) error {
	a := &applier{
		ApplyOptions:   opts,
		plan:           p,
		systemdRunning: isSystemdRunning(ctx),
		units:          map[Part]string{},
		restartPending: map[Part]bool{},
	}

	// These checks come first, so that no file is edited if a daemon cannot be restarted.
	if err := a.findUnits(ctx); err != nil {
		return err
	}
	if err := a.checkContainerdRestartIsSafe(ctx); err != nil {
		return err
	}

	steps := []step{a.saveRecord, a.writeGpuguardConfig, a.startServices, a.updateDaemons, a.updateLogind}
	if p.opts.Remove {
		steps = []step{a.saveRecord, a.updateDaemons, a.updateLogind}
	}
	for _, run := range steps {
		if err := run(ctx); err != nil {
			// The rollback must also run after an interrupt, so that the node keeps working.
			return a.rollBack(context.WithoutCancel(ctx), err)
		}
	}

	if err := a.stopUnusedServices(ctx); err != nil {
		return err
	}
	if p.opts.Remove {
		return a.finishRemoval(ctx)
	}
	return nil
}

// finishRemoval reverts gpuguard's own config and deletes the install record. It leaves either of
// them for a later run if a daemon that depends on it has not been restarted.
func (a *applier) finishRemoval(ctx context.Context) error {
	// The gate runs until kubelet has restarted, and needs its config for that long.
	if a.restartPending[PartKubelet] {
		return nil
	}
	if err := a.writeGpuguardConfig(ctx); err != nil {
		return err
	}

	if a.restartPending[PartContainerd] {
		return nil
	}
	removeEmptyDirs(a.plan.record.Directories)
	return removeIfExists(a.plan.layout.RecordFile)
}

// rollBack runs the rollback steps in reverse order, and returns an error that wraps cause.
// It stops at the first step that fails, because a change that remains may depend on earlier changes.
func (a *applier) rollBack(ctx context.Context, cause error) error {
	for _, revert := range slices.Backward(a.rollbackSteps) {
		if err := revert(ctx); err != nil {
			return errors.Join(cause, fmt.Errorf("the rollback failed too, so check the node by hand: %w", err))
		}
	}
	return fmt.Errorf("%w; all changes were rolled back", cause)
}

// onRollback registers a step that reverts a change.
func (a *applier) onRollback(revert step) {
	a.rollbackSteps = append(a.rollbackSteps, revert)
}

// saveRecord writes the install record. It runs before any file is edited, so that a later run
// can find every edit even if this run crashes.
func (a *applier) saveRecord(context.Context) error {
	path := a.plan.layout.RecordFile
	previous, err := readContent(path)
	if err != nil {
		return err
	}

	newDirs := a.plan.draft.missingDirs()
	dirs := slices.Concat(a.plan.record.Directories, newDirs)
	slices.Sort(dirs)
	a.plan.record.Directories = slices.Compact(dirs)

	a.onRollback(func(context.Context) error {
		removeEmptyDirs(newDirs)
		if !previous.exists {
			return removeIfExists(path)
		}
		return statefile.Write(path, []byte(previous.text))
	})
	return statefile.Save(path, a.plan.record)
}

// writeFiles writes the changed files of the given parts, and registers a rollback step for each file.
func (a *applier) writeFiles(parts ...Part) error {
	for _, path := range a.plan.draft.changedPaths(parts...) {
		e := a.plan.draft[path]
		if err := replaceFile(path, e.before, e.after); err != nil {
			return err
		}
		a.onRollback(func(context.Context) error {
			return replaceFile(path, e.after, e.before)
		})
	}
	return nil
}

func (a *applier) writeGpuguardConfig(context.Context) error {
	return a.writeFiles(PartGpuguard)
}

// updateLogind writes logind's files and makes logind reload them. SIGHUP does that without a restart.
func (a *applier) updateLogind(ctx context.Context) error {
	changed := len(a.plan.draft.changedPaths(PartLogind)) > 0
	needsReload := changed && a.systemdRunning && isActive(ctx, logindUnit)
	if !needsReload {
		return a.writeFiles(PartLogind)
	}

	// The reload is registered before the write, so that a rollback restores the files and then reloads.
	a.onRollback(reloadLogind)
	if err := a.writeFiles(PartLogind); err != nil {
		return err
	}
	a.plan.addDone("reloaded logind's config")
	return reloadLogind(ctx)
}

func reloadLogind(ctx context.Context) error {
	return runSystemctl(ctx, "kill", "--signal=HUP", logindUnit)
}
