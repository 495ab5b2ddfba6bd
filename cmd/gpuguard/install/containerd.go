package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
)

const printAdvice = `run "gpuguard install --print"`

func (p *Plan) planContainerd(ctx context.Context) error {
	c, d := p.layout.Containerd, p.layout.Distribution
	unstarted := c.Program == "" || d != Stock && !paths.Exists(c.Config)
	switch wanted := p.opts.needsHandler(); {
	case !wanted && unstarted:
		return nil
	case !wanted:
		return p.checkRemoval(ctx)
	case d == EKS && p.layout.Offline:
		p.todo("nodeadm writes containerd's and kubelet's files at each boot: %s, and add that to the node's user data", printAdvice)
		return nil
	case unstarted && d.isRancher():
		return p.addToRancherTemplates()
	case unstarted && d != Stock:
		return fmt.Errorf("%s has yet to write %s, or to unpack containerd; install once it has started", d, c.Config)
	case unstarted:
		return errors.New("containerd is not installed, and so cannot judge the edit; install it first, or give --containerd-binary")
	}
	sources, before, err := p.loadDraftConfig(ctx)
	if err == nil {
		err = c.checkImports(ctx)
	}
	if err != nil {
		return err
	}
	if existing := before.handlers.ByName[containerd.HandlerName]; existing.Type != "" {
		return p.keepHandler(existing)
	}
	model, err := chooseBaseHandler(before.handlers, p.opts.FromHandler)
	if err != nil {
		return err
	}
	var refusal error
	for _, spot := range p.configTargets(sources, before.version) {
		err := p.tryHandler(ctx, spot, before, model)
		if err == nil {
			p.explainHandler(spot, model)
			return nil
		}
		refusal = cmp.Or(refusal, fmt.Errorf("cannot add the handler to %s: %w", spot.path, err))
	}
	return refusal
}

// regeneratedDraft returns the draft as containerd will find it, once the distribution has made its files anew.
func (p *Plan) regeneratedDraft() (draft, error) {
	files := maps.Clone(p.draft)
	if !p.record.has(PartContainerd) {
		return files, nil
	}
	sources, err := loadSources(files, p.layout.Containerd.Config)
	for _, s := range sources {
		if p.layout.isGenerated(s.path) {
			err = errors.Join(err, files.change(PartContainerd, s.path, "", deleteHandler))
		}
	}
	return files, err
}

// loadDraftConfig returns containerd's settings with the installer's lines taken out.
func (p *Plan) loadDraftConfig(ctx context.Context) ([]source, dump, error) {
	files, err := p.regeneratedDraft()
	if err != nil {
		return nil, dump{}, err
	}
	sources, err := loadSources(files, p.layout.Containerd.Config)
	if err != nil {
		return nil, dump{}, err
	}
	settings, err := p.layout.Containerd.dump(ctx, sources)
	return sources, settings, err
}

// keepHandler accepts one that is not in a block of the installer's, if it will do.
func (p *Plan) keepHandler(h containerd.Handler) error {
	faults := h.MissingAnnotationConfig()
	if !h.IsGuarded() || h.Path != "" && checkPrograms(h.Path) != nil {
		faults = append(faults, fmt.Sprintf("runtime_path = %q", p.layout.Shim))
	}
	if len(faults) > 0 {
		return fmt.Errorf("containerd already has a handler %q, which needs %s; mend or remove it", containerd.HandlerName, strings.Join(faults, " and "))
	}
	p.handler = &h
	p.note("containerd already has a handler %q, which stays as it is.", containerd.HandlerName)
	return nil
}

// tryHandler adds the handler to the draft, if containerd then has it and is otherwise as before.
func (p *Plan) tryHandler(ctx context.Context, at configTarget, before dump, model string) error {
	lines, err := formatHandler(at.section, containerd.HandlerName, cloneHandler(before.handler(model), p.layout.Shim))
	if err != nil {
		return err
	}
	after, err := p.dumpWith(ctx, at, lines)
	// Before 2.0, the first handler in a file takes the place of the built-in one.
	if _, kept := after.handlers.ByName["runc"]; err == nil && !kept && before.handler("runc") != nil {
		builtIn, _ := formatHandler(at.section, "runc", withoutEmpty(before.handler("runc")))
		lines += builtIn
		after, err = p.dumpWith(ctx, at, lines)
	}
	if err != nil {
		return err
	}
	h := after.handlers.ByName[containerd.HandlerName]
	if !h.IsGuarded() || len(h.MissingAnnotationConfig()) > 0 {
		return errors.New("containerd would not take it from there, as when an import overrides it")
	}
	if others := before.differences(after); len(others) > 0 {
		return fmt.Errorf("that would also change %s", strings.Join(others[:min(len(others), 3)], ", "))
	}
	p.handler = &h
	return p.draft.append(PartContainerd, at.path, at.firstLine, lines)
}

func (p *Plan) dumpWith(ctx context.Context, at configTarget, lines string) (dump, error) {
	files, err := p.regeneratedDraft()
	if err := cmp.Or(err, files.append(PartContainerd, cmp.Or(at.endsUpIn, at.path), at.firstLine, lines)); err != nil {
		return dump{}, err
	}
	sources, err := loadSources(files, p.layout.Containerd.Config)
	if err != nil {
		return dump{}, err
	}
	return p.layout.Containerd.dump(ctx, sources)
}

func (p *Plan) explainHandler(at configTarget, model string) {
	p.note("The handler is a clone of %q.", model)
	switch d := p.layout.Distribution; {
	case d == EKS:
		p.todo("nodeadm undoes this at the next boot: %s, and add that to the node's user data", printAdvice)
	case d == K0s:
		p.note("k0s restarts containerd by itself when %s changes. Uninstall before an upgrade to k0s 1.36, which refuses a drop-in of version 2.", at.path)
	case d == Stock && at.path != p.layout.Containerd.Config:
		p.note("%s replaces all of CRI's settings, so the handler is there. Install again if its owner rewrites it.", at.path)
	}
}

// checkRemoval makes sure that containerd starts without the handler.
func (p *Plan) checkRemoval(ctx context.Context) error {
	_, after, err := p.loadDraftConfig(ctx)
	if err != nil {
		// Settings that were broken already are no reason to keep gpuguard.
		if sources, loadErr := loadSources(draft{}, p.layout.Containerd.Config); loadErr == nil {
			if _, dumpErr := p.layout.Containerd.dump(ctx, sources); dumpErr == nil {
				return fmt.Errorf("containerd would not start without gpuguard's lines: %w", err)
			}
		}
		p.note("containerd cannot judge the edit: %v", err)
		return nil
	}
	handlers := after.handlers
	if h := handlers.ByName[handlers.Default]; h.IsGuarded() || handlers.Default == containerd.HandlerName {
		return fmt.Errorf("containerd's default_runtime_name is %q, so no pod could start without gpuguard; set it back first", handlers.Default)
	}
	if h := handlers.ByName[containerd.HandlerName]; h.IsGuarded() {
		p.handler = &h
	}
	for _, name := range slices.Sorted(maps.Keys(handlers.ByName)) {
		if handlers.ByName[name].IsGuarded() || name == containerd.HandlerName {
			p.note("containerd's handler %q is not the installer's, and stays. Its pods cannot start once the shim is gone.", name)
		}
	}
	return nil
}
