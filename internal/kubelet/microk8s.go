package kubelet

import (
	"cmp"
	"os"
	"strings"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// kubelite is MicroK8s's one process for kubelet and the control plane.
const kubelite = "kubelite"

func fromKubelite(args []string, getenv func(string) string) (Kubelet, error) {
	flags := procfs.NewFlagSet(kubelite)
	file := flags.String("kubelet-args-file", "/var/snap/microk8s/current/args/kubelet", "")
	if err := flags.Parse(args); err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, err
	}
	return FromArgsFile(*file, getenv)
}

// FromArgsFile reads the file in which MicroK8s keeps kubelet's flags.
func FromArgsFile(path string, getenv func(string) string) (Kubelet, error) {
	text, readErr := os.ReadFile(path)
	var args []string
	for line := range strings.Lines(strings.NewReplacer(`"`, "", "'", "").Replace(string(text))) {
		if !strings.HasPrefix(strings.TrimSpace(line), "#") {
			args = append(args, strings.Fields(os.Expand(line, getenv))...)
		}
	}
	k, err := fromArgs(args, "/")
	k.Startup.ArgsFile = path
	return k, cmp.Or(readErr, err)
}
