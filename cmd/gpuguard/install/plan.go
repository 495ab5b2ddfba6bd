package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
	"github.com/gpuguard/gpuguard/internal/containerd"
)

// Plan holds the changes that bring a node to the state that its [Options] describe.
type Plan struct {
	Report

	layout NodeLayout
	// opts are the options of this run. In an install, they are merged with the options of earlier runs.
	opts   Options
	record record

	// reverted has the node's files with the edits of earlier runs removed.
	reverted draft
	// draft has the files as they will be written.
	draft draft

	// handler is the gpuguard handler that containerd's files will define, as containerd loads it.
	// It is nil if there will be no handler, or if containerd could not validate it.
	handler *containerd.Handler
	// gateConfigured is set if kubelet's files or flags will have the gate as the image endpoint.
	// It is false despite Reserve if the operator has to make the edit.
	gateConfigured bool
	// servicesNeedRestart is set if a setting changes that the agent and the gate read only at startup.
	servicesNeedRestart bool
}

// NewPlan reads the node's files, plans the edits, and has containerd validate them. It changes nothing on the node.
func NewPlan(ctx context.Context, layout NodeLayout, opts Options) (*Plan, error) {
	rec, err := loadRecord(layout.RecordFile)
	if err != nil {
		return nil, err
	}
	p := &Plan{
		Report: newReport(layout.Distribution),
		layout: layout,
		opts:   opts,
		record: rec,
		draft:  draft{},
	}
	if !opts.Remove {
		p.mergeRecordedOptions()
	}

	if err := p.checkLayout(); err != nil {
		return nil, err
	}
	if err := p.revertEarlierRuns(); err != nil {
		return nil, err
	}
	if err := p.planContainerd(ctx); err != nil {
		return nil, err
	}
	if err := p.planKubelet(); err != nil {
		return nil, err
	}
	if err := p.planGpuguardConfig(); err != nil {
		return nil, err
	}
	if err := p.checkShimUnused(ctx); err != nil {
		return nil, err
	}

	p.recordEditedFiles()
	for _, path := range p.draft.changedPaths(PartGpuguard, PartContainerd, PartKubelet, PartLogind) {
		p.addFileChange(path, p.draft[path])
	}
	return p, nil
}

// AllFeaturesActive reports whether the plan sets up every enabled feature. It is false if a feature
// needs an edit that the operator has to make, or if containerd could not validate the handler.
func (p *Plan) AllFeaturesActive() bool {
	gateReady := p.gateConfigured == p.opts.enables(Reserve)
	handlerReady := p.handler != nil || !p.opts.needsHandler()
	return gateReady && handlerReady
}

// mergeRecordedOptions completes the options with those of earlier runs, and records the result.
func (p *Plan) mergeRecordedOptions() {
	merged := p.opts.mergeWith(p.record.Options)
	if merged.flags() != p.opts.flags() {
		p.addNote("Options of earlier runs are kept (--reset discards them), so this run is: gpuguard install %s",
			merged.flags())
	}
	p.opts = merged
	p.record.Options = merged
}

// checkLayout verifies that the daemons and programs that an install needs were found.
// An uninstall needs none of them.
func (p *Plan) checkLayout() error {
	if p.opts.Remove {
		return nil
	}

	const offlineAdvice = "; before a node's first boot, use --offline"
	online := !p.layout.Offline
	needsKubelet := p.opts.enables(Reserve)
	switch {
	case p.layout.containerdErr != nil:
		return p.layout.containerdErr
	case online && p.layout.Containerd.Process == 0:
		return errors.New("no containerd is running; start it or give --containerd-address" + offlineAdvice)
	case online && needsKubelet && p.layout.Kubelet.Process == 0:
		return errors.New("no kubelet is running; start it or give --without reserve" + offlineAdvice)
	case needsKubelet && p.layout.kubeletErr != nil:
		return fmt.Errorf("read kubelet's config: %w", p.layout.kubeletErr)
	case p.opts.needsHandler():
		return checkShimInstalled(p.layout.Shim)
	}
	return nil
}

// revertEarlierRuns removes the edits of earlier runs from the draft, and saves the result in p.reverted.
// Besides the recorded files it checks the usual files, in case the install record was lost.
func (p *Plan) revertEarlierRuns() error {
	files := map[string]Part{p.layout.ConfigFile: PartGpuguard}
	for _, path := range p.layout.containerdFiles(p.draft) {
		files[path] = PartContainerd
	}
	for _, path := range p.layout.kubeletFiles() {
		files[path] = PartKubelet
	}
	for _, path := range installedLogindDropIns(p.layout.SystemdDirs) {
		files[path] = PartLogind
	}
	maps.Copy(files, p.record.Files)

	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := p.revertFile(files[path], path); err != nil {
			return err
		}
	}
	p.reverted = maps.Clone(p.draft)
	return nil
}

// revertFile removes the edits of earlier runs from one file in the draft.
func (p *Plan) revertFile(part Part, path string) error {
	hadBlock, err := p.draft.removeBlocks(part, path)
	if err != nil {
		return err
	}
	if hadBlock {
		p.record.Files[path] = part
		return nil
	}
	if _, recorded := p.record.Files[path]; !recorded {
		return nil
	}

	// An earlier run edited the file, but it has no block markers. It may be JSON, or a tool such as
	// nvidia-ctk may have rewritten it without its comments.
	switch {
	case part == PartKubelet:
		return p.draft.change(part, path, "", p.record.unsetUnmarkedEndpoint)
	case part == PartContainerd && !p.opts.needsHandler() && strings.HasSuffix(path, ".toml"):
		return p.draft.change(part, path, "", deleteHandler)
	}
	return nil
}

// recordEditedFiles adds the files that will contain the installer's edits to the install record.
func (p *Plan) recordEditedFiles() {
	for path, e := range p.draft {
		writtenByInstall := !p.opts.Remove && e.changed() && e.after.exists
		if writtenByInstall || confedit.HasBlock(e.after.text) {
			p.record.Files[path] = e.part
		}
	}
}
