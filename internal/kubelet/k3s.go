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
	// K3sSocket is the socket of the containerd that is embedded in k3s and RKE2.
	K3sSocket = "/run/k3s/containerd/containerd.sock"

	systemctlTimeout = time.Second
)

// k3sConfiguration is the part of k3s's config file that affects its kubelet.
type k3sConfiguration struct {
	DataDir         string    `json:"data-dir"`
	NodeName        string    `json:"node-name"`
	RuntimeEndpoint string    `json:"container-runtime-endpoint"`
	ImageEndpoint   string    `json:"image-service-endpoint"`
	KubeletArgs     oneOrMany `json:"kubelet-arg"`
	// MoreKubeletArgs is appended to KubeletArgs. In k3s, a key that ends in "+" extends the value from earlier files.
	MoreKubeletArgs oneOrMany `json:"kubelet-arg+"`
}

// oneOrMany is a list of strings that can also be written as a single string.
type oneOrMany []string

func (o *oneOrMany) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	return json.Unmarshal(data, (*[]string)(o))
}

// FromK3sFile is like [Find], for a k3s or RKE2 that is not running. It reads only their files.
func FromK3sFile(configFile, dataDir string) (Kubelet, error) {
	return fromK3s([]string{"--data-dir=" + dataDir}, configFile)
}

// fromK3s reconstructs the command line of the kubelet that is embedded in k3s, and parses it.
// args is k3s's command line. k3s's config file is defaultConfigFile, unless args has --config.
func fromK3s(args []string, defaultConfigFile string) (Kubelet, error) {
	flags := procfs.NewFlagSet("k3s")
	var (
		configFile      = flags.StringP("config", "c", defaultConfigFile, "")
		dataDir         = flags.StringP("data-dir", "d", "", "")
		nodeName        = flags.String("node-name", "", "")
		runtimeEndpoint = flags.String("container-runtime-endpoint", "", "")
		imageEndpoint   = flags.String("image-service-endpoint", "", "")
		kubeletArgs     = flags.StringArray("kubelet-arg", nil, "")
	)
	if err := flags.Parse(args); err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, fmt.Errorf("k3s's command line: %w", err)
	}

	// k3s's flags override its config files.
	cfg, readErr := readK3sConfigFiles(*configFile)
	cfg.DataDir = cmp.Or(*dataDir, cfg.DataDir, "/var/lib/rancher/k3s")
	cfg.NodeName = cmp.Or(*nodeName, cfg.NodeName)
	cfg.RuntimeEndpoint = cmp.Or(*runtimeEndpoint, cfg.RuntimeEndpoint, K3sSocket)
	cfg.ImageEndpoint = cmp.Or(*imageEndpoint, cfg.ImageEndpoint)
	hasKubeletArgFlag := len(*kubeletArgs) > 0
	if hasKubeletArgFlag {
		cfg.KubeletArgs = *kubeletArgs
	}

	k, err := fromArgs(cfg.kubeletCommandLine(), "/")
	k.Startup.K3sFile = *configFile
	k.Startup.K3sFlagsHideFile = hasKubeletArgFlag
	if err == nil {
		k.NodeConfig.Source = sourceK3s
	}
	return k, errors.Join(readErr, err)
}

// kubeletCommandLine returns the flags that k3s passes to its kubelet, as far as gpuguard needs them.
func (c k3sConfiguration) kubeletCommandLine() []string {
	agentDir := filepath.Join(c.DataDir, "agent")
	args := []string{
		"--kubeconfig=" + agentDir + "/kubelet.kubeconfig",
		"--tls-cert-file=" + agentDir + "/serving-kubelet.crt",
		"--hostname-override=" + c.NodeName,
		"--container-runtime-endpoint=" + c.RuntimeEndpoint,
	}
	if c.ImageEndpoint != "" {
		args = append(args, "--image-service-endpoint="+c.ImageEndpoint)
	}

	// Since 1.32, k3s writes its defaults to a drop-in file. Earlier versions pass them as flags.
	dropInDir := agentDir + "/etc/kubelet.conf.d"
	usesDropIns := paths.Exists(dropInDir+"/00-k3s-defaults.conf") || paths.Exists(dropInDir+"/00-rke2-defaults.conf")
	if usesDropIns {
		args = append(args, "--config-dir="+dropInDir)
	} else {
		args = append(args,
			"--eviction-hard=imagefs.available<5%,nodefs.available<5%",
			"--eviction-minimum-reclaim=imagefs.available=10%,nodefs.available=10%",
			"--serialize-image-pulls=false",
		)
	}

	for _, arg := range c.KubeletArgs {
		flag := "--" + strings.TrimLeft(arg, "-")
		if usesDropIns && strings.HasPrefix(flag, "--config") {
			// k3s copies the files from the operator's --config and --config-dir into dropInDir.
			continue
		}
		// The operator's flag replaces an earlier flag with the same name.
		name, _, _ := strings.Cut(flag, "=")
		args = slices.DeleteFunc(args, func(other string) bool { return strings.HasPrefix(other, name+"=") })
		args = append(args, flag)
	}
	return args
}

// readK3sConfigFiles reads k3s's main config file and then its drop-in files. It skips missing files.
func readK3sConfigFiles(configFile string) (k3sConfiguration, error) {
	var cfg k3sConfiguration
	dropIns, _ := filepath.Glob(configFile + ".d/*.y*ml")
	for _, path := range append([]string{configFile}, dropIns...) {
		data, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return cfg, fmt.Errorf("%s: %w", path, err)
		}
		if err := yaml.Unmarshal(data, &cfg); err != nil {
			return cfg, fmt.Errorf("%s: %w", path, err)
		}
		cfg.KubeletArgs = append(cfg.KubeletArgs, cfg.MoreKubeletArgs...)
		cfg.MoreKubeletArgs = nil
	}
	return cfg, nil
}

// unitArgs returns the ExecStart command line of the systemd service that a process belongs to.
// k3s erases its arguments from /proc/PID/cmdline, because they can contain a token.
func unitArgs(ctx context.Context, procDir string) []string {
	cgroups, _ := os.ReadFile(filepath.Join(procDir, "cgroup"))
	unit := serviceNamePattern.Find(cgroups)
	if unit == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, systemctlTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "systemctl", "show", "--value", "--property=ExecStart", "--", string(unit))
	output, _ := cmd.Output()
	return parseExecStart(string(output))
}

var serviceNamePattern = regexp.MustCompile(`[^/\n]+\.service`)

// parseExecStart returns the command line in the output of "systemctl show --property=ExecStart".
func parseExecStart(output string) []string {
	_, rest, _ := strings.Cut(output, "argv[]=")
	line, _, _ := strings.Cut(rest, " ; ")
	return strings.Fields(line)
}
