package install

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
)

var importsKey = confedit.Key{"imports"}

// loadConfig returns containerd's config files as they are in a draft, and the config that containerd
// builds from them. An empty draft gives the files on disk.
func (c Containerd) loadConfig(ctx context.Context, files draft) ([]source, configDump, error) {
	sources, err := loadSources(files, c.Config)
	if err != nil {
		return nil, configDump{}, err
	}
	dump, err := c.dumpSources(ctx, sources)
	return sources, dump, err
}

// dumpSources runs "containerd config dump" on temporary copies of the sources. The node's own
// containerd has to merge the files, because the merge rules differ between releases.
func (c Containerd) dumpSources(ctx context.Context, sources []source) (configDump, error) {
	dir, err := os.MkdirTemp("", "gpuguard-install-")
	if err != nil {
		return configDump{}, err
	}
	defer os.RemoveAll(dir)

	// Before 2.0, containerd dumps nothing without a file, so give it an empty file.
	if len(sources) == 0 {
		sources = []source{{path: c.Config}}
	}
	var copies, pathPairs []string
	for i, s := range sources {
		copyPath := filepath.Join(dir, strconv.Itoa(i)+".toml")
		copies = append(copies, copyPath)
		pathPairs = append(pathPairs, copyPath, s.path)
	}

	// The copy of the main file imports all other copies, and those import nothing.
	for i, s := range sources {
		var imports []string
		if i == 0 {
			imports = copies[1:]
		}
		if err := writeWithImports(copies[i], s.text, imports); err != nil {
			return configDump{}, err
		}
	}
	return c.dumpFile(ctx, copies[0], strings.NewReplacer(pathPairs...))
}

// writeWithImports writes a containerd config to path, with its imports replaced by the given files.
func writeWithImports(path, text string, imports []string) error {
	text, err := confedit.Delete(text, importsKey)
	if err != nil {
		return err
	}
	if len(imports) > 0 {
		// A JSON list of strings is also valid TOML.
		list, _ := json.Marshal(imports)
		text, err = confedit.Set(text, importsKey, string(list))
		if err != nil {
			return err
		}
	}
	return os.WriteFile(path, []byte(text), 0o600)
}

// checkImports verifies that containerd loads the same files that [loadSources] finds.
func (c Containerd) checkImports(ctx context.Context) error {
	sources, err := loadSources(draft{}, c.Config)
	if err != nil {
		return err
	}
	if len(sources) <= 1 {
		return nil
	}

	// If both dumps fail, the error about the real files is the more useful.
	fromCopies, copiesErr := c.dumpSources(ctx, sources)
	actual, err := c.dumpFile(ctx, c.Config, strings.NewReplacer())
	if err != nil {
		return err
	}
	if copiesErr != nil {
		return copiesErr
	}

	if len(actual.differences(fromCopies)) > 0 {
		return fmt.Errorf("containerd does not load all the files that %s imports "+
			"(old releases skip relative patterns); make the imports absolute", c.Config)
	}
	return nil
}

// dumpFile runs "containerd config dump" on a main config file. If containerd fails, originalPaths
// replaces the paths of temporary copies in its message.
func (c Containerd) dumpFile(ctx context.Context, path string, originalPaths *strings.Replacer) (configDump, error) {
	cmd := exec.CommandContext(ctx, c.Program, "--config", path, "config", "dump")
	// k3s is a multi-call binary, which selects the program by argv[0].
	cmd.Args[0] = "containerd"
	// A containerd from a snap needs the snap's libraries.
	if libraryPath := c.Process.Getenv("LD_LIBRARY_PATH"); libraryPath != "" {
		cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+libraryPath)
	}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr

	output, err := cmd.Output()
	if err != nil {
		message := originalPaths.Replace(lastLine(stderr.String()))
		return configDump{}, fmt.Errorf("%s config dump: %w: %s", c.Program, err, message)
	}
	return parseDump(string(output))
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}
