package install

import (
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
	// logindDefaultDelay is systemd's default for InhibitDelayMaxSec.
	logindDefaultDelay = 5 * time.Second
	logindDropInDir    = "logind.conf.d"
	// logindDropInSuffix ends the name of every logind drop-in that the installer writes.
	logindDropInSuffix = "gpuguard.conf"
)

// systemdDirs are the directories with logind's config, in order of falling precedence.
// The installer writes to the first directory.
var systemdDirs = []string{"/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd"}

// LogindDelayWithoutInstaller returns the InhibitDelayMaxSec that logind's files would set without the
// installer's lines.
func LogindDelayWithoutInstaller() (time.Duration, error) {
	files := draft{}
	for _, path := range installedLogindDropIns(systemdDirs) {
		if _, err := files.removeBlocks(PartLogind, path); err != nil {
			return 0, err
		}
	}
	delay, _, err := readLogindDelay(files, systemdDirs)
	return delay, err
}

// installedLogindDropIns returns the logind drop-ins that earlier runs may have written.
func installedLogindDropIns(dirs []string) []string {
	dropIns, _ := filepath.Glob(filepath.Join(dirs[0], logindDropInDir, "*"+logindDropInSuffix))
	return dropIns
}

// raiseLogindDelay adds a drop-in to the draft that raises InhibitDelayMaxSec to wanted, unless it is
// already that high. The setting limits how long the agent can delay a shutdown.
func raiseLogindDelay(files draft, dirs []string, wanted time.Duration) error {
	delay, effectiveDropIn, err := readLogindDelay(files, dirs)
	if err != nil {
		return err
	}
	if delay >= wanted {
		return nil
	}

	// The drop-in whose name sorts last takes effect. Choose a name that sorts just late enough, so that
	// it does not override a longer delay that kubelet or the operator sets later.
	name := "10-" + logindDropInSuffix
	if effectiveDropIn >= name {
		name = strings.TrimSuffix(effectiveDropIn, ".conf") + "_" + logindDropInSuffix
	}
	lines := fmt.Sprintf("[Login]\nInhibitDelayMaxSec=%.0f", math.Ceil(wanted.Seconds()))
	return files.appendBlock(PartLogind, filepath.Join(dirs[0], logindDropInDir, name), "", lines)
}

// readLogindDelay returns the InhibitDelayMaxSec that logind's files set in a draft, and the name of the
// drop-in that sets it. The name is empty if the value comes from logind.conf or is the default.
func readLogindDelay(files draft, dirs []string) (delay time.Duration, effectiveDropIn string, err error) {
	delay = logindDefaultDelay
	pathsByName := findLogindFiles(files, dirs)
	for _, name := range slices.Sorted(maps.Keys(pathsByName)) {
		path := pathsByName[name]
		file, err := files.read(path)
		if err != nil {
			return 0, "", fmt.Errorf("%s: %w", path, err)
		}
		options, err := unit.DeserializeOptions(strings.NewReader(file.text))
		if err != nil {
			return 0, "", fmt.Errorf("%s: %w", path, err)
		}

		for _, option := range options {
			if option.Section != "Login" || option.Name != "InhibitDelayMaxSec" {
				continue
			}
			// logind ignores an invalid value.
			if span, valid := parseTimeSpan(option.Value); valid {
				delay = span
				effectiveDropIn = name
			}
		}
	}
	return delay, effectiveDropIn, nil
}

// findLogindFiles returns the paths of the files that logind reads, by drop-in name. logind.conf has the
// name "", so that it sorts first. Of two files with the same name, logind reads only the file in the
// directory with the higher precedence.
func findLogindFiles(files draft, dirs []string) map[string]string {
	pathsByName := map[string]string{}
	for _, dir := range slices.Backward(dirs) {
		mainFile := filepath.Join(dir, "logind.conf")
		if paths.Exists(mainFile) {
			pathsByName[""] = mainFile
		}
		dropIns, _ := files.glob(filepath.Join(dir, logindDropInDir, "*.conf"))
		for _, path := range dropIns {
			pathsByName[filepath.Base(path)] = path
		}
	}
	return pathsByName
}
