package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/containerd"
)

// Plan is what it takes to grant a [Options].
type Plan struct {
	Report

	layout NodeLayout
	opts   Options
	// reverted is the files with no line of the installer's, and draft as they are to be.
	reverted, draft draft
	record          record
	// handler is the one that containerd's files will give it, and gateConfigured whether
	// kubelet's will name the gate. Both differ from the wish where the operator has to act.
	handler        *containerd.Handler
	gateConfigured bool
	// servicesNeedRestart is set if the agent and the gate must restart to find containerd or the upstream.
	servicesNeedRestart bool
}

// Report is the JSON output of install and uninstall.
type Report struct {
	Distribution Distribution `json:"distribution"`
	Files        []FileChange `json:"files"`
	// Done is what has been done beside the files, and ToDo what is left for the operator.
	Done  []string `json:"done"`
	ToDo  []string `json:"toDo"`
	Notes []string `json:"notes"`
}

// FileChange has a unified diff.
type FileChange struct {
	Path string `json:"path"`
	Diff string `json:"diff"`
}

func (r *Report) did(format string, args ...any) {
	r.Done = append(r.Done, fmt.Sprintf(format, args...))
}

func (r *Report) todo(format string, args ...any) {
	r.ToDo = append(r.ToDo, fmt.Sprintf(format, args...))
}

func (r *Report) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// NewPlan reads the node's files and has containerd judge the edit. It changes nothing.
func NewPlan(ctx context.Context, site NodeLayout, wish Options) (*Plan, error) {
	p := &Plan{layout: site, opts: wish, draft: draft{}}
	p.Report = Report{Distribution: site.Distribution, Files: []FileChange{}, Done: []string{}, ToDo: []string{}, Notes: []string{}}
	var err error
	if p.record, err = loadRecord(site.RecordFile); err != nil {
		return nil, err
	}
	if !wish.Remove {
		if p.opts = wish.mergeWith(p.record.Options); p.opts.flags() != wish.flags() {
			p.note("With the choices of earlier runs, which --reset forgets, this is: gpuguard install %s", p.opts.flags())
		}
		p.record.Options = p.opts
	}
	for _, step := range []func() error{
		p.checkLayout, p.undoEarlierRuns, func() error { return p.planContainerd(ctx) }, p.planKubelet, p.planGpuguardConfig,
		func() error { return p.refuseWhilePodsRun(ctx) },
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	for path, e := range p.draft {
		if e.after != e.before && e.after.exists && !wish.Remove || confedit.HasBlock(e.after.text) {
			p.record.Files[path] = e.part
		}
	}
	for _, path := range p.draft.changed(PartGpuguard, PartContainerd, PartKubelet, PartLogind) {
		e := p.draft[path]
		p.Files = append(p.Files, FileChange{path, udiff.Unified(label(path, e.before), label(path, e.after), e.before.text, e.after.text)})
	}
	return p, nil
}

// AllFeaturesActive reports whether nothing that is left to the operator keeps a job from working.
func (p *Plan) AllFeaturesActive() bool {
	return p.gateConfigured == p.opts.enables(Reserve) && (p.handler != nil || !p.opts.needsHandler())
}

func label(path string, c content) string {
	if !c.exists {
		return "/dev/null"
	}
	return path
}

func (p *Plan) checkLayout() error {
	const offline = "; before a node's first boot, use --offline"
	switch live := !p.layout.Offline && !p.opts.Remove; {
	case p.layout.containerdErr != nil && !p.opts.Remove:
		return p.layout.containerdErr
	case live && p.layout.Containerd.Process == 0:
		return errors.New("no containerd is running; start it or give --containerd-address" + offline)
	case live && p.layout.Kubelet.Process == 0 && p.opts.enables(Reserve):
		return errors.New("no kubelet is running; start it or give --without reserve" + offline)
	case p.layout.kubeletErr != nil && p.opts.enables(Reserve):
		return fmt.Errorf("read kubelet's settings: %w", p.layout.kubeletErr)
	case p.opts.needsHandler():
		return checkPrograms(p.layout.Shim)
	}
	return nil
}

// undoEarlierRuns looks in the usual places too, in case the record is lost.
func (p *Plan) undoEarlierRuns() error {
	files := map[string]Part{p.layout.ConfigFile: PartGpuguard}
	for part, paths := range map[Part][]string{PartContainerd: p.containerdFiles(), PartKubelet: p.kubeletFiles(), PartLogind: p.logindFiles()} {
		for _, path := range paths {
			files[path] = part
		}
	}
	maps.Copy(files, p.record.Files)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		part := files[path]
		_, recorded := p.record.Files[path]
		marked, err := p.draft.undo(part, path)
		switch {
		case err != nil:
		case marked:
			p.record.Files[path] = part
		case recorded && part == PartKubelet:
			err = p.draft.change(part, path, "", p.unsetUnmarkedEndpoint)
		case recorded && part == PartContainerd && !p.opts.needsHandler() && strings.HasSuffix(path, ".toml"):
			// Tools such as nvidia-ctk rewrite the file, and drop its comments.
			err = p.draft.change(part, path, "", deleteHandler)
		}
		if err != nil {
			return err
		}
	}
	p.reverted = maps.Clone(p.draft)
	return nil
}
