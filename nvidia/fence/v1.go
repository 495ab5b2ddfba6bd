package fence

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

// rulesV1 has a rule for each minor, since the controller knows no ranges.
// They leave "m" alone: runc allows mknod of everything in each container, and
// the kernel refuses a child what its parent is denied.
func (p Policy) rulesV1() (allow, deny []string) {
	for _, guarded := range p.guarded {
		for minor := guarded.first; minor <= guarded.last; minor++ {
			rule := fmt.Sprintf("c %d:%d rw", guarded.major, minor)
			if slices.Contains(p.granted, device{guarded.major, minor}) {
				allow = append(allow, rule)
			} else {
				deny = append(deny, rule)
			}
		}
	}
	return allow, deny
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
