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

const (
	// userDataAdvice tells the operator how to make the edits permanent on EKS.
	userDataAdvice = `run "gpuguard install --print", and add its output to the node's user data`
	// maxReportedKeys limits the number of config keys that one error lists.
	maxReportedKeys = 3
)

// planContainerd adds gpuguard's runtime handler to the draft. If the options need no handler, it
// checks that containerd works without the handler.
func (p *Plan) planContainerd(ctx context.Context) error {
	daemon := p.layout.Containerd
	distro := p.layout.Distribution
	// All distributions except Stock generate containerd's config file when they start.
	awaitsConfig := distro != Stock && !paths.Exists(daemon.Config)
	canValidate := daemon.Program != "" && !awaitsConfig

	if !p.opts.needsHandler() {
		if !canValidate {
			return nil
		}
		return p.checkHandlerRemoval(ctx)
	}

	switch {
	case distro == EKS && p.layout.Offline:
		p.addToDo("nodeadm writes containerd's and kubelet's files at each boot: %s", userDataAdvice)
		return nil
	case canValidate:
		return p.planHandler(ctx)
	case distro.isRancher():
		return p.addToRancherTemplates()
	case distro != Stock:
		return fmt.Errorf("%s has not written %s or unpacked containerd yet; install after it has started",
			distro, daemon.Config)
	default:
		return errors.New("containerd is not installed, so the edit cannot be validated; " +
			"install it first, or give --containerd-binary")
	}
}

// planHandler adds the handler to the first config target where containerd accepts it.
// If no target works, it returns the error of the first target.
func (p *Plan) planHandler(ctx context.Context) error {
	sources, before, err := p.loadDraftConfig(ctx)
	if err != nil {
		return err
	}
	if err := p.layout.Containerd.checkImports(ctx); err != nil {
		return err
	}

	if existing := before.handlers.ByName[containerd.HandlerName]; existing.Type != "" {
		return p.keepExistingHandler(existing)
	}
	baseName, err := chooseBaseHandler(before.handlers, p.opts.FromHandler)
	if err != nil {
		return err
	}

	var firstErr error
	for _, target := range p.layout.configTargets(sources, before.version) {
		err := p.tryAddHandler(ctx, target, before, baseName)
		if err == nil {
			p.reportHandler(target, baseName)
			return nil
		}
		if firstErr == nil {
			firstErr = fmt.Errorf("cannot add the handler to %s: %w", target.path, err)
		}
	}
	return firstErr
}

// regeneratedDraft returns a copy of the draft that predicts the files after the distribution has
// generated them again. Until then, a generated file still has the handler that an earlier run
// added to its template, so the handler is deleted from the copy.
func (p *Plan) regeneratedDraft() (draft, error) {
	files := maps.Clone(p.draft)
	if !p.record.hasFilesOf(PartContainerd) {
		return files, nil
	}

	sources, err := loadSources(files, p.layout.Containerd.Config)
	if err != nil {
		return nil, err
	}
	var errs []error
	for _, s := range sources {
		if p.layout.isGenerated(s.path) {
			errs = append(errs, files.change(PartContainerd, s.path, "", deleteHandler))
		}
	}
	return files, errors.Join(errs...)
}

// loadDraftConfig returns containerd's files and config for the current draft. It is called before
// the handler is added, so the result has none of the installer's lines.
func (p *Plan) loadDraftConfig(ctx context.Context) ([]source, configDump, error) {
	files, err := p.regeneratedDraft()
	if err != nil {
		return nil, configDump{}, err
	}
	return p.layout.Containerd.loadConfig(ctx, files)
}

// keepExistingHandler accepts a "gpuguard" handler that is outside the installer's blocks, if the
// handler runs gpuguard's shim and passes on the annotations that the shim needs.
func (p *Plan) keepExistingHandler(handler containerd.Handler) error {
	missing := handler.MissingAnnotationConfig()
	if !hasUsableShim(handler) {
		missing = append(missing, fmt.Sprintf("runtime_path = %q", p.layout.Shim))
	}
	if len(missing) > 0 {
		return fmt.Errorf("containerd already has a handler %q, which needs %s; fix or remove it",
			containerd.HandlerName, strings.Join(missing, " and "))
	}

	p.handler = &handler
	p.addNote("containerd already has a handler %q, which stays as it is.", containerd.HandlerName)
	return nil
}

// tryAddHandler adds a clone of the handler baseName to target in the draft. It first verifies that
// containerd would load the new handler from there, and that no other setting would differ from before.
func (p *Plan) tryAddHandler(ctx context.Context, target configTarget, before configDump, baseName string) error {
	clone := cloneHandler(before.handlerTable(baseName), p.layout.Shim)
	lines, err := formatHandler(target.section, containerd.HandlerName, clone)
	if err != nil {
		return err
	}
	after, err := p.dumpWithLines(ctx, target, lines)
	if err != nil {
		return err
	}

	// Before containerd 2.0, the first handler in a file replaces the built-in runc handler.
	// In that case the file must define the runc handler too.
	runc := before.handlerTable(runcHandler)
	_, runcKept := after.handlers.ByName[runcHandler]
	if runc != nil && !runcKept {
		runcLines, _ := formatHandler(target.section, runcHandler, withoutEmptyValues(runc))
		lines += runcLines
		after, err = p.dumpWithLines(ctx, target, lines)
		if err != nil {
			return err
		}
	}

	handler := after.handlers.ByName[containerd.HandlerName]
	if !handler.IsGuarded() || len(handler.MissingAnnotationConfig()) > 0 {
		return errors.New("containerd would not load the handler from that file; an import may override it")
	}
	if changedKeys := before.differences(after); len(changedKeys) > 0 {
		reported := changedKeys[:min(len(changedKeys), maxReportedKeys)]
		return fmt.Errorf("the edit would also change %s", strings.Join(reported, ", "))
	}

	p.handler = &handler
	return p.draft.appendBlock(PartContainerd, target.path, target.firstLine, lines)
}

// dumpWithLines returns the config that containerd would have with lines added to target.
// It does not change the draft.
func (p *Plan) dumpWithLines(ctx context.Context, target configTarget, lines string) (configDump, error) {
	files, err := p.regeneratedDraft()
	if err != nil {
		return configDump{}, err
	}
	loadedPath := cmp.Or(target.generatedPath, target.path)
	if err := files.appendBlock(PartContainerd, loadedPath, target.firstLine, lines); err != nil {
		return configDump{}, err
	}
	_, dump, err := p.layout.Containerd.loadConfig(ctx, files)
	return dump, err
}

// reportHandler adds what the operator should know about the new handler to the report.
func (p *Plan) reportHandler(target configTarget, baseName string) {
	p.addNote("The handler is a clone of %q.", baseName)

	distro := p.layout.Distribution
	switch {
	case distro == EKS:
		p.addToDo("nodeadm undoes this at the next boot: %s", userDataAdvice)
	case distro == K0s:
		p.addNote("k0s restarts containerd by itself when %s changes. "+
			"Uninstall before an upgrade to k0s 1.36, which refuses a drop-in of version 2.", target.path)
	case distro == Stock && target.path != p.layout.Containerd.Config:
		p.addNote("%s replaces the whole CRI config, so the handler goes into that file. "+
			"Install again if another tool rewrites it.", target.path)
	}
}

// checkHandlerRemoval verifies that containerd can start, and can run pods, without the installer's lines.
func (p *Plan) checkHandlerRemoval(ctx context.Context) error {
	_, after, err := p.loadDraftConfig(ctx)
	if err != nil {
		_, _, currentErr := p.layout.Containerd.loadConfig(ctx, draft{})
		if currentErr == nil {
			return fmt.Errorf("containerd would not start without gpuguard's lines: %w", err)
		}
		// The config on disk is already invalid, which must not block the removal.
		p.addNote("containerd cannot validate the edit: %v", err)
		return nil
	}

	handlers := after.handlers
	if handlers.ByName[handlers.Default].IsGuarded() || handlers.Default == containerd.HandlerName {
		return fmt.Errorf("containerd's default_runtime_name is %q, so no pod could start without gpuguard; "+
			"set it back first", handlers.Default)
	}

	if remaining := handlers.ByName[containerd.HandlerName]; remaining.IsGuarded() {
		p.handler = &remaining
	}
	for _, name := range slices.Sorted(maps.Keys(handlers.ByName)) {
		if handlers.ByName[name].IsGuarded() || name == containerd.HandlerName {
			p.addNote("containerd's handler %q was not added by the installer, so it stays. "+
				"Its pods cannot start once the shim is removed.", name)
		}
	}
	return nil
}
