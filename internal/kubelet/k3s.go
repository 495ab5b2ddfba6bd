package kubelet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

const (
	k3sConfigFile = "/etc/rancher/k3s/config.yaml"
	// K3sSocket is that of the containerd which k3s and RKE2 run themselves.
	K3sSocket = "/run/k3s/containerd/containerd.sock"
)

// k3sConfiguration is the part of k3s's own file that reaches its kubelet.
type k3sConfiguration struct {
	DataDir         string    `json:"data-dir"`
	NodeName        string    `json:"node-name"`
	RuntimeEndpoint string    `json:"container-runtime-endpoint"`
	ImageEndpoint   string    `json:"image-service-endpoint"`
	KubeletArgs     oneOrMany `json:"kubelet-arg"`
	// A key that ends in a plus adds to what the earlier files have.
	MoreKubeletArgs oneOrMany `json:"kubelet-arg+"`
}

type oneOrMany []string

func (o *oneOrMany) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	return json.Unmarshal(data, (*[]string)(o))
}

// FromK3sFile is [Find] for a k3s or an RKE2 that does not run.
func FromK3sFile(configFile, dataDir string) (Kubelet, error) {
	return fromK3s([]string{"--data-dir=" + dataDir}, configFile)
}

// fromK3s rebuilds the command line of the kubelet inside k3s.
func fromK3s(args []string, configFile string) (Kubelet, error) {
	flags := procfs.NewFlagSet("k3s")
	var (
		file        = flags.StringP("config", "c", configFile, "")
		dataDir     = flags.StringP("data-dir", "d", "", "")
		nodeName    = flags.String("node-name", "", "")
		runtime     = flags.String("container-runtime-endpoint", "", "")
		images      = flags.String("image-service-endpoint", "", "")
		kubeletArgs = flags.StringArray("kubelet-arg", nil, "")
	)
	if err := flags.Parse(args); err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, fmt.Errorf("k3s's command line: %w", err)
	}
	own, fault := readK3sConfigFiles(*file)

	agent := filepath.Join(cmp.Or(*dataDir, own.DataDir, "/var/lib/rancher/k3s"), "agent")
	line := []string{
		"--kubeconfig=" + agent + "/kubelet.kubeconfig", "--tls-cert-file=" + agent + "/serving-kubelet.crt",
		"--hostname-override=" + cmp.Or(*nodeName, own.NodeName), "--container-runtime-endpoint=" + cmp.Or(*runtime, own.RuntimeEndpoint, K3sSocket),
	}
	if endpoint := cmp.Or(*images, own.ImageEndpoint); endpoint != "" {
		line = append(line, "--image-service-endpoint="+endpoint)
	}
	if len(*kubeletArgs) > 0 {
		own.KubeletArgs = *kubeletArgs
	}
	// Before 1.32 k3s gave its defaults as flags, and wrote no drop-in.
	if dropIns := agent + "/etc/kubelet.conf.d"; paths.Exists(dropIns+"/00-k3s-defaults.conf") || paths.Exists(dropIns+"/00-rke2-defaults.conf") {
		// k3s copies the operator's own files in among them.
		own.KubeletArgs = slices.DeleteFunc(own.KubeletArgs, func(arg string) bool { return strings.HasPrefix(strings.TrimLeft(arg, "-"), "config") })
		line = append(line, "--config-dir="+dropIns)
	} else {
		line = append(line, "--eviction-hard=imagefs.available<5%,nodefs.available<5%", "--serialize-image-pulls=false")
	}
	for _, arg := range own.KubeletArgs {
		// The operator's flag takes the place of k3s's own.
		flag := "--" + strings.TrimLeft(arg, "-")
		name, _, _ := strings.Cut(flag, "=")
		line = append(slices.DeleteFunc(line, func(other string) bool { return strings.HasPrefix(other, name+"=") }), flag)
	}
	k, err := fromArgs(line, "/")
	if k.Startup.K3sFile, k.Startup.K3sFlagsHideFile = *file, len(*kubeletArgs) > 0; err == nil {
		k.NodeConfig.Source = sourceK3s
	}
	return k, errors.Join(fault, err)
}

func readK3sConfigFiles(file string) (k3sConfiguration, error) {
	var all k3sConfiguration
	dropIns, _ := filepath.Glob(file + ".d/*.y*ml")
	for _, path := range append([]string{file}, dropIns...) {
		data, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			err = yaml.Unmarshal(data, &all)
		}
		if err != nil {
			return all, fmt.Errorf("%s: %w", path, err)
		}
		all.KubeletArgs, all.MoreKubeletArgs = append(all.KubeletArgs, all.MoreKubeletArgs...), nil
	}
	return all, nil
}

// unitArgs returns the command line of the service that a process belongs to.
// k3s wipes its own, since that can hold a token.
func unitArgs(ctx context.Context, procDir string) []string {
	groups, _ := os.ReadFile(filepath.Join(procDir, "cgroup"))
	unit := serviceNamePattern.Find(groups)
	if unit == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	shown, _ := exec.CommandContext(ctx, "systemctl", "show", "--value", "--property=ExecStart", "--", string(unit)).Output()
	return parseExecStart(string(shown))
}

var serviceNamePattern = regexp.MustCompile(`[^/\n]+\.service`)

func parseExecStart(shown string) []string {
	_, rest, _ := strings.Cut(shown, "argv[]=")
	line, _, _ := strings.Cut(rest, " ; ")
	return strings.Fields(line)
}
