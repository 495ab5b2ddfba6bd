// Command runc-without-limits runs runc after taking the CPU and memory limits
// out of the spec. CRI always sets some, and a cgroup v2 hierarchy beside a v1
// one has no controller to apply them to. Device rules need none.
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
	if err == nil {
		err = syscall.Exec(runc, os.Args, os.Environ())
	}
	log.Fatal(err)
}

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
	if data, err = json.Marshal(spec); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}
