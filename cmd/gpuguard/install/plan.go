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

	site NodeLayout
	wish Options
	// bare is the files with no line of the installer's, and draft as they are to be.
	bare, draft draft
	record      record
	// handler is the one that containerd's files will give it, and gateFiled whether
	// kubelet's will name the gate. Both differ from the wish where the operator has to act.
	handler   *containerd.Handler
	gateFiled bool
	// servicesMove is set if the agent and the gate must restart to find containerd or the upstream.
	servicesMove bool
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
	p := &Plan{site: site, wish: wish, draft: draft{}}
	p.Report = Report{Distribution: site.Distribution, Files: []FileChange{}, Done: []string{}, ToDo: []string{}, Notes: []string{}}
	var err error
	if p.record, err = loadRecord(site.Record); err != nil {
		return nil, err
	}
	if !wish.Remove {
		if p.wish = wish.over(p.record.Wish); p.wish.flags() != wish.flags() {
			p.note("With the choices of earlier runs, which --reset forgets, this is: gpuguard install %s", p.wish.flags())
		}
		p.record.Wish = p.wish
	}
	for _, step := range []func() error{
		p.checkSite, p.undoEarlierRuns, func() error { return p.planContainerd(ctx) }, p.planKubelet, p.planSettings,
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
	for _, path := range p.draft.changed(PartSettings, PartContainerd, PartKubelet, PartLogind) {
		e := p.draft[path]
		p.Files = append(p.Files, FileChange{path, udiff.Unified(label(path, e.before), label(path, e.after), e.before.text, e.after.text)})
	}
	return p, nil
}

// AllFeaturesActive reports whether nothing that is left to the operator keeps a job from working.
func (p *Plan) AllFeaturesActive() bool {
	return p.gateFiled == p.wish.has(Reserve) && (p.handler != nil || !p.wish.needsHandler())
}

func label(path string, c content) string {
	if !c.exists {
		return "/dev/null"
	}
	return path
}

func (p *Plan) checkSite() error {
	const offline = "; before a node's first boot, use --offline"
	switch live := !p.site.Offline && !p.wish.Remove; {
	case p.site.containerdFault != nil && !p.wish.Remove:
		return p.site.containerdFault
	case live && p.site.Containerd.Process == 0:
		return errors.New("no containerd is running; start it or give --containerd-address" + offline)
	case live && p.site.Kubelet.Process == 0 && p.wish.has(Reserve):
		return errors.New("no kubelet is running; start it or give --without reserve" + offline)
	case p.site.kubeletFault != nil && p.wish.has(Reserve):
		return fmt.Errorf("read kubelet's settings: %w", p.site.kubeletFault)
	case p.wish.needsHandler():
		return checkPrograms(p.site.Shim)
	}
	return nil
}

// undoEarlierRuns looks in the usual places too, in case the record is lost.
func (p *Plan) undoEarlierRuns() error {
	files := map[string]Part{p.site.Settings: PartSettings}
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
		case recorded && part == PartContainerd && !p.wish.needsHandler() && strings.HasSuffix(path, ".toml"):
			// Tools such as nvidia-ctk rewrite the file, and drop its comments.
			err = p.draft.change(part, path, "", deleteHandler)
		}
		if err != nil {
			return err
		}
	}
	p.bare = maps.Clone(p.draft)
	return nil
}
