package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// ApplyOptions is how a plan is carried out.
type ApplyOptions struct {
	// Restart allows restarts of containerd, kubelet and gpuguard's services.
	Restart bool
	// Timeout is how long each daemon has to come back.
	Timeout time.Duration
}

// applier is one execution of a plan.
type applier struct {
	*Plan
	ApplyOptions

	// systemdRunning is set where systemd runs, and so units can be started and not only enabled.
	systemdRunning bool
	// units has the service of each daemon that may be restarted.
	units map[Part]string
	// restartPending is set if a daemon goes on with its old settings.
	restartPending map[Part]bool
	// rollbackSteps takes back what has been done so far, from its end.
	rollbackSteps []func(context.Context) error
}

// Apply carries out the plan, and takes it back if a step fails. Kubelet is the
// last to learn of the gate and the first to forget it, since it stops without it.
func (p *Plan) Apply(ctx context.Context, manner ApplyOptions) error {
	r := &applier{Plan: p, ApplyOptions: manner, systemdRunning: isSystemdRunning(ctx), restartPending: map[Part]bool{}}
	if err := r.findUnits(ctx); err != nil {
		return err
	}
	steps := []func(context.Context) error{r.saveRecord, r.writeGpuguardConfig, r.startServices, r.updateDaemons, r.updateLogind}
	if p.opts.Remove {
		steps = []func(context.Context) error{r.saveRecord, r.updateDaemons, r.updateLogind}
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			// An interrupt, too, must leave a node that works.
			return r.rollBack(context.WithoutCancel(ctx), err)
		}
	}
	if err := r.stopUnusedServices(ctx); err != nil || !p.opts.Remove {
		return err
	}
	if r.restartPending[PartKubelet] {
		return nil
	}
	// Only now, since the gate needs its settings for as long as it serves.
	if err := r.writeGpuguardConfig(ctx); err != nil || r.restartPending[PartContainerd] {
		return err
	}
	removeEmptyDirs(p.record.Directories)
	return removeIfExists(p.layout.RecordFile)
}

// rollBack stops at a step that it cannot take back, since that may need the earlier ones.
func (r *applier) rollBack(ctx context.Context, cause error) error {
	for _, undo := range slices.Backward(r.rollbackSteps) {
		if err := undo(ctx); err != nil {
			return errors.Join(cause, fmt.Errorf("the roll-back failed too, so the node needs a look: %w", err))
		}
	}
	return fmt.Errorf("%w; all changes were rolled back", cause)
}

func (r *applier) onFailure(undo func(context.Context) error) {
	r.rollbackSteps = append(r.rollbackSteps, undo)
}

// saveRecord comes before any edit, so that a crash leaves none that a later run cannot find.
func (r *applier) saveRecord(context.Context) error {
	before, err := readContent(r.layout.RecordFile)
	if err != nil {
		return err
	}
	var made []string
	for path, e := range r.draft {
		if e.after.exists {
			made = append(made, missingDirs(path)...)
		}
	}
	r.record.Directories = slices.Compact(slices.Sorted(slices.Values(append(r.record.Directories, made...))))
	r.onFailure(func(context.Context) error {
		if removeEmptyDirs(made); !before.exists {
			return removeIfExists(r.layout.RecordFile)
		}
		return statefile.Write(r.layout.RecordFile, []byte(before.text))
	})
	return statefile.Save(r.layout.RecordFile, r.record)
}

func (r *applier) write(parts ...Part) error {
	for _, path := range r.draft.changed(parts...) {
		e := r.draft[path]
		if err := replace(path, e.before, e.after); err != nil {
			return err
		}
		r.onFailure(func(context.Context) error { return replace(path, e.after, e.before) })
	}
	return nil
}

func (r *applier) writeGpuguardConfig(context.Context) error { return r.write(PartGpuguard) }

// updateLogind needs no restart: logind reads its files again on SIGHUP.
func (r *applier) updateLogind(ctx context.Context) error {
	if len(r.draft.changed(PartLogind)) == 0 || !r.systemdRunning || !isActive(ctx, logindUnit) {
		return r.write(PartLogind)
	}
	reload := func(ctx context.Context) error { return runSystemctl(ctx, "kill", "--signal=HUP", logindUnit) }
	r.onFailure(reload)
	if err := r.write(PartLogind); err != nil {
		return err
	}
	r.did("had logind read its settings again")
	return reload(ctx)
}
