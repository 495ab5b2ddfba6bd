package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/procfs"
	"github.com/gpuguard/gpuguard/internal/socket"
)

func (p *Plan) process(daemon Part) procfs.Process {
	if daemon == PartKubelet {
		return p.layout.Kubelet.Process
	}
	return p.layout.Containerd.Process
}

// findUnits comes first, so that a daemon that cannot be restarted costs no edit.
func (r *applier) findUnits(ctx context.Context) (err error) {
	r.units = map[Part]string{}
	for _, daemon := range []Part{PartContainerd, PartKubelet} {
		if r.Restart && r.process(daemon) != 0 && (daemon == PartContainerd || r.gateConfigured || r.record.has(PartKubelet)) {
			if r.units[daemon], err = unitOf(ctx, r.process(daemon)); err != nil {
				return err
			}
		}
	}
	behind, err := r.needsRestart(ctx, PartContainerd)
	if unit := r.units[PartContainerd]; unit != "" && behind {
		// The shims are in containerd's cgroup.
		if mode, err := systemctlOutput(ctx, "show", "--value", "--property=KillMode", unit); err != nil || mode != "process" && mode != "none" {
			return cmp.Or(err, fmt.Errorf("%s has KillMode=%s, so a restart would end every pod; give it KillMode=process, or leave out --restart", unit, mode))
		}
	}
	return err
}

func (r *applier) updateDaemons(ctx context.Context) error {
	order := []Part{PartContainerd, PartKubelet}
	if unit := r.units[PartKubelet]; unit != "" && unit == r.units[PartContainerd] {
		return r.update(ctx, order...)
	}
	if !r.opts.enables(Reserve) {
		slices.Reverse(order)
	}
	for _, daemon := range order {
		if err := r.update(ctx, daemon); err != nil {
			return err
		}
	}
	return nil
}

// update writes the files of daemons that share a service, and restarts that if they do not follow them yet.
func (r *applier) update(ctx context.Context, daemons ...Part) error {
	unit, restarted := r.units[daemons[0]], false
	var behind []Part
	// Before the writes, so that it is undone after them.
	r.onFailure(func(ctx context.Context) error {
		if !restarted {
			return nil
		}
		return cmp.Or(r.revertUntestedEdits(behind), r.restart(ctx, unit, func(ctx context.Context) error { return r.checkResponding(ctx, daemons) }))
	})
	if err := r.write(daemons...); err != nil {
		return err
	}
	for _, daemon := range daemons {
		if is, err := r.needsRestart(ctx, daemon); err != nil {
			return err
		} else if is {
			behind = append(behind, daemon)
		}
	}
	if len(behind) == 0 {
		return nil
	}
	if !r.Restart {
		r.restartPending[behind[0]] = true
		r.todo("restart %s, or run this again with --restart", behind[0])
		return nil
	}
	restarted = true
	return r.restart(ctx, unit, func(ctx context.Context) error {
		err := r.checkResponding(ctx, daemons)
		for _, daemon := range behind {
			if err == nil {
				err = r.checkConfigActive(ctx, daemon, true)
			}
		}
		return err
	})
}

// revertUntestedEdits takes out the lines of an earlier run without --restart, which the daemons have never run with.
func (r *applier) revertUntestedEdits(daemons []Part) (err error) {
	for _, path := range r.reverted.changed(daemons...) {
		if e := r.draft[path]; e.before == e.after && (e.part != PartContainerd || len(containerd.RunningShimIDs()) == 0) {
			err = cmp.Or(err, replace(path, e.before, r.reverted[path].after))
		}
	}
	return err
}

func (p *Plan) checkConfigActive(ctx context.Context, daemon Part, justStarted bool) error {
	if daemon == PartKubelet {
		return p.checkKubeletConfigActive(ctx, justStarted)
	}
	return p.checkContainerdConfigActive(ctx)
}

// needsRestart reports whether a daemon runs with other settings than the draft gives it.
// A daemon that is merely slow to answer is no reason for a restart.
func (p *Plan) needsRestart(ctx context.Context, daemon Part) (bool, error) {
	switch {
	case p.process(daemon) == 0, daemon == PartKubelet && !p.gateConfigured && !p.record.has(PartKubelet):
		return false, nil
	case daemon == PartKubelet && p.gateConfigured != socket.IsGate(p.layout.Kubelet.ImageEndpoint):
		return true, nil
	}
	err := p.checkConfigActive(ctx, daemon, false)
	// A containerd without CRI has no handler, and one that is starting will read the files as they are.
	if errors.Is(err, errStaleConfig) || daemon == PartContainerd && p.handler == nil || p.layout.Offline {
		return errors.Is(err, errStaleConfig), nil
	}
	return false, err
}

// checkResponding returns nil if the daemons are up, with whatever settings.
func (r *applier) checkResponding(ctx context.Context, daemons []Part) error {
	var err error
	if slices.Contains(daemons, PartContainerd) {
		_, err = r.liveHandlers(ctx)
	}
	if slices.Contains(daemons, PartKubelet) {
		err = cmp.Or(err, r.checkKubeletResponding(ctx))
	}
	return err
}

func (r *applier) restart(ctx context.Context, unit string, check func(context.Context) error) error {
	// A service that has failed too often refuses to start.
	_ = runSystemctl(ctx, "reset-failed", unit)
	restarting, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	err := runSystemctl(restarting, "restart", unit)
	if err == nil {
		err = waitFor(ctx, r.Timeout, check)
	}
	if err != nil {
		return fmt.Errorf("restart %s (see journalctl -u %[1]s): %w", unit, err)
	}
	r.did("restarted %s", unit)
	return nil
}

// CheckRemoved returns nil if a plan of removal finds nothing that still needs gpuguard's binaries.
func (p *Plan) CheckRemoved(ctx context.Context) error {
	left := p.draft.changed(PartContainerd, PartKubelet, PartLogind)
	for _, daemon := range []Part{PartContainerd, PartKubelet} {
		if behind, err := p.needsRestart(ctx, daemon); err != nil {
			return err
		} else if behind {
			left = append(left, "the running "+string(daemon))
		}
	}
	if len(left) > 0 {
		return fmt.Errorf(`gpuguard is still set up in %s; run "gpuguard uninstall --restart" first`, strings.Join(left, ", "))
	}
	return nil
}
