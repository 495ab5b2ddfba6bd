package devicefilter

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

// allowAllList is the content of devices.list in a cgroup that allows devices by default.
const allowAllList = "a *:* rwm\n"

func (p Policy) applyV1(dir string) error {
	allow, deny := p.rulesV1()
	if err := writeRules(filepath.Join(dir, "devices.deny"), deny); err != nil {
		return err
	}

	list, err := os.ReadFile(filepath.Join(dir, "devices.list"))
	if err != nil {
		return err
	}
	// In a cgroup that allows devices by default, the allow rules only remove the deny rules of
	// an earlier policy. That takes effect in child cgroups that are created afterwards. In a
	// cgroup that denies devices by default, the allow rules would grant new access.
	if string(list) != allowAllList {
		return nil
	}
	return writeRules(filepath.Join(dir, "devices.allow"), allow)
}

// rulesV1 returns the rules for devices.allow and devices.deny. The v1 controller does not support
// ranges, so each minor needs its own rule unless a whole major is denied. A wildcard is used where
// possible, because the time to apply the rules grows with the square of their number.
//
// The rules never deny mknod ("m"). runc allows mknod of all devices in each container, and the
// kernel rejects a rule that allows a child cgroup what its parent is denied.
func (p Policy) rulesV1() (allow, deny []string) {
	for _, restricted := range p.restricted {
		if restricted.last == everyMinor {
			wildcard := fmt.Sprintf("c %d:* rw", restricted.major)
			anyGranted := slices.ContainsFunc(p.granted, func(d device) bool { return d.major == restricted.major })
			if !anyGranted {
				deny = append(deny, wildcard)
				continue
			}
			allow = append(allow, wildcard)
		}
		for _, minor := range restricted.possibleMinors() {
			rule := fmt.Sprintf("c %d:%d rw", restricted.major, minor)
			if p.Denies(restricted.major, minor) {
				deny = append(deny, rule)
			} else {
				allow = append(allow, rule)
			}
		}
	}
	return allow, deny
}

// Pin creates an empty child in a container's own v1 cgroup, so that the cgroup's rules survive
// "systemctl daemon-reload". A reload resets the device rules of any cgroup that has no children.
func Pin(group cgroup.Group) error {
	if group.Unified {
		return nil
	}
	return os.MkdirAll(filepath.Join(group.Path, "gpuguard-pin"), 0o755)
}

func writeRules(path string, rules []string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for _, rule := range rules {
		// The kernel accepts only one rule in each write.
		if _, err := file.WriteString(rule); err != nil {
			closeErr := file.Close()
			return errors.Join(fmt.Errorf("rule %q: %w", rule, err), closeErr)
		}
	}
	return file.Close()
}
