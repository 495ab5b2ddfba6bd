package devicefilter

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/internal/cgroup"
)

func (p Policy) applyV1(dir string) error {
	allow, deny := p.rulesV1()
	if err := writeRules(filepath.Join(dir, "devices.deny"), deny); err != nil {
		return err
	}
	// Where all else is allowed, these rules lift an earlier policy's denial, for
	// cgroups made from now on. In any other cgroup they would grant access.
	list, err := os.ReadFile(filepath.Join(dir, "devices.list"))
	if err != nil || string(list) != "a *:* rwm\n" {
		return err
	}
	return writeRules(filepath.Join(dir, "devices.allow"), allow)
}

// rulesV1 has a rule for each minor where a wildcard will not do, since the
// controller knows no ranges. The kernel's time for them grows with the square of
// their number. They leave "m" alone: runc allows mknod of everything in each
// container, and the kernel refuses a child what its parent is denied.
func (p Policy) rulesV1() (allow, deny []string) {
	for _, guarded := range p.restricted {
		if guarded.last == everyMinor {
			wildcard := fmt.Sprintf("c %d:* rw", guarded.major)
			if !slices.ContainsFunc(p.granted, func(d device) bool { return d.major == guarded.major }) {
				deny = append(deny, wildcard)
				continue
			}
			allow = append(allow, wildcard)
		}
		for _, minor := range guarded.possibleMinors() {
			rule := fmt.Sprintf("c %d:%d rw", guarded.major, minor)
			if p.Denies(guarded.major, minor) {
				deny = append(deny, rule)
			} else {
				allow = append(allow, rule)
			}
		}
	}
	return allow, deny
}

// Pin keeps the rules on a container's own v1 cgroup through a reload of systemd,
// which resets those of any cgroup that has no children.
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
		// The kernel takes one rule for each write.
		if _, err := file.WriteString(rule); err != nil {
			return errors.Join(fmt.Errorf("rule %q: %w", rule, err), file.Close())
		}
	}
	return file.Close()
}
