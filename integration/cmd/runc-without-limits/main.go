// Command runc-without-limits removes the CPU and memory limits from the OCI spec,
// and then runs runc. CRI always sets some limits, but on a host whose controllers
// are bound to cgroup v1, the v2 hierarchy has no controller to enforce them.
// Device rules are kept, because on v2 they need no controller.
package main

import (
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

func main() {
	if i := slices.Index(os.Args, "--bundle"); i >= 0 {
		if err := stripLimits(filepath.Join(os.Args[i+1], "config.json")); err != nil {
			log.Fatal(err)
		}
	}
	runc, err := exec.LookPath("runc")
	if err != nil {
		log.Fatal(err)
	}
	// Exec returns only if it fails.
	log.Fatal(syscall.Exec(runc, os.Args, os.Environ()))
}

// stripLimits rewrites the spec at path without any resource settings other than the device rules.
func stripLimits(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return err
	}
	if resources := spec.Linux.Resources; resources != nil {
		spec.Linux.Resources = &specs.LinuxResources{Devices: resources.Devices}
	}
	data, err = json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}
