package install

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
)

// dump has containerd load copies of the sources, and returns the settings that
// it makes of them. How it merges files differs from one release to the next.
func (c Containerd) dump(ctx context.Context, sources []source) (dump, error) {
	dir, err := os.MkdirTemp("", "gpuguard-install-")
	if err != nil {
		return dump{}, err
	}
	defer os.RemoveAll(dir)
	// Before 2.0, containerd dumps nothing without a file.
	if len(sources) == 0 {
		sources = []source{{path: c.Config}}
	}
	var copies, renames []string
	for i, s := range sources {
		copies = append(copies, filepath.Join(dir, strconv.Itoa(i)+".toml"))
		renames = append(renames, copies[i], s.path)
	}
	for i, s := range sources {
		text, err := confedit.Delete(s.text, confedit.Key{"imports"})
		if i == 0 && len(copies) > 1 && err == nil {
			imports, _ := json.Marshal(copies[1:])
			text, err = confedit.Set(text, confedit.Key{"imports"}, string(imports))
		}
		if err := errors.Join(err, os.WriteFile(copies[i], []byte(text), 0o600)); err != nil {
			return dump{}, err
		}
	}
	return c.dumpFile(ctx, copies[0], strings.NewReplacer(renames...))
}

// checkImports makes sure that containerd loads the files that [loadSources] finds.
func (c Containerd) checkImports(ctx context.Context) error {
	sources, err := loadSources(draft{}, c.Config)
	if err != nil || len(sources) < 2 {
		return err
	}
	copied, copyErr := c.dump(ctx, sources)
	actual, err := c.dumpFile(ctx, c.Config, strings.NewReplacer())
	if err := cmp.Or(err, copyErr); err != nil || len(actual.differences(copied)) == 0 {
		return err
	}
	return fmt.Errorf("containerd does not load all that %s imports, as an old one does with a relative pattern; make the imports absolute", c.Config)
}

func (c Containerd) dumpFile(ctx context.Context, path string, renames *strings.Replacer) (dump, error) {
	command := exec.CommandContext(ctx, c.Program, "--config", path, "config", "dump")
	// k3s is one binary under many names, and a snap brings its own libraries.
	command.Args[0] = "containerd"
	if libraries := c.Process.Getenv("LD_LIBRARY_PATH"); libraries != "" {
		command.Env = append(os.Environ(), "LD_LIBRARY_PATH="+libraries)
	}
	var complaint bytes.Buffer
	command.Stderr = &complaint
	output, err := command.Output()
	if err != nil {
		return dump{}, fmt.Errorf("%s config dump: %w: %s", c.Program, err, renames.Replace(lastLine(complaint.String())))
	}
	return parseDump(string(output))
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}
