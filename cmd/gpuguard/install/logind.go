package install

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/unit"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	logindDefaultDelay = 5 * time.Second
	logindDropIns      = "logind.conf.d"
	logindSuffix       = "gpuguard.conf"
)

var systemdDirs = []string{"/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd"}

// LogindDelayWithoutInstaller returns the delay that logind's files would give without the installer's.
func LogindDelayWithoutInstaller() (time.Duration, error) {
	p := &Plan{layout: NodeLayout{SystemdDirs: systemdDirs}, draft: draft{}}
	for _, path := range p.logindFiles() {
		if _, err := p.draft.undo(PartLogind, path); err != nil {
			return 0, err
		}
	}
	delay, _, err := p.logindDelay()
	return delay, err
}

func (p *Plan) logindFiles() []string {
	files, _ := filepath.Glob(filepath.Join(p.layout.SystemdDirs[0], logindDropIns, "*"+logindSuffix))
	return files
}

// planLogind raises the time for which logind lets the agent delay a shutdown.
func (p *Plan) planLogind(wanted time.Duration) error {
	delay, lastDropIn, err := p.logindDelay()
	if err != nil || delay >= wanted {
		return err
	}
	// The name is the earliest that wins today, so that it holds down no delay that kubelet or the operator sets later.
	name := "10-" + logindSuffix
	if lastDropIn >= name {
		name = strings.TrimSuffix(lastDropIn, ".conf") + "_" + logindSuffix
	}
	lines := fmt.Sprintf("[Login]\nInhibitDelayMaxSec=%.0f", math.Ceil(wanted.Seconds()))
	return p.draft.append(PartLogind, filepath.Join(p.layout.SystemdDirs[0], logindDropIns, name), "", lines)
}

// logindDelay returns the one that its files give, and the name of the drop-in that decides it.
func (p *Plan) logindDelay() (delay time.Duration, lastDropIn string, _ error) {
	// Of two files of one name, that in the stronger directory counts.
	byName := map[string]string{}
	for _, dir := range slices.Backward(p.layout.SystemdDirs) {
		if main := filepath.Join(dir, "logind.conf"); paths.Exists(main) {
			byName[""] = main
		}
		dropIns, _ := p.draft.glob(filepath.Join(dir, logindDropIns, "*.conf"))
		for _, path := range dropIns {
			byName[filepath.Base(path)] = path
		}
	}
	delay = logindDefaultDelay
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		file, err := p.draft.read(byName[name])
		options, parseErr := unit.DeserializeOptions(strings.NewReader(file.text))
		if err := cmp.Or(err, parseErr); err != nil {
			return 0, "", fmt.Errorf("%s: %w", byName[name], err)
		}
		for _, option := range options {
			if span, valid := parseTimeSpan(option.Value); valid && option.Section == "Login" && option.Name == "InhibitDelayMaxSec" {
				delay, lastDropIn = span, name
			}
		}
	}
	return delay, lastDropIn, nil
}
