package kubelet

import (
	"os"
	"strings"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// kubelite is the name of the single process in which MicroK8s runs kubelet and the control plane.
const kubelite = "kubelite"

// fromKubelite finds kubelet's args file on kubelite's command line, and reads that file.
func fromKubelite(args []string, getenv func(string) string) (Kubelet, error) {
	flags := procfs.NewFlagSet(kubelite)
	file := flags.String("kubelet-args-file", "/var/snap/microk8s/current/args/kubelet", "")
	if err := flags.Parse(args); err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, err
	}
	return FromArgsFile(*file, getenv)
}

// FromArgsFile reads the file in which MicroK8s stores kubelet's flags.
// It removes quotes, skips comment lines, and expands variables with getenv.
func FromArgsFile(path string, getenv func(string) string) (Kubelet, error) {
	text, readErr := os.ReadFile(path)
	unquoted := strings.NewReplacer(`"`, "", "'", "").Replace(string(text))
	var args []string
	for line := range strings.Lines(unquoted) {
		if !strings.HasPrefix(strings.TrimSpace(line), "#") {
			args = append(args, strings.Fields(os.Expand(line, getenv))...)
		}
	}

	// If the file cannot be read, the caller gets the defaults together with the error.
	k, err := fromArgs(args, "/")
	k.Startup.ArgsFile = path
	if readErr != nil {
		return k, readErr
	}
	return k, err
}
