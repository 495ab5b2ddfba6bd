// Package kubelet reads the configuration of the kubelet that runs on this node.
package kubelet

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

// configzRetryInterval is the time to wait before querying /configz again after a query has failed.
const configzRetryInterval = 10 * time.Minute

// errFilesNotRead is the value of ConfigReader.err between finding a new kubelet process and reading its files.
var errFilesNotRead = errors.New("kubelet's config files have not been read yet")

// ErrNotRunning means that no kubelet process was found.
var ErrNotRunning = errors.New("no kubelet process is running")

// Kubelet is the part of a kubelet's configuration that gpuguard needs.
type Kubelet struct {
	// NodeConfig always has the default ImageRoot, because only containerd knows the real directory.
	NodeConfig eviction.NodeConfig
	Kubeconfig string
	NodeName   string
	// Process is kubelet's directory in /proc. It changes when kubelet restarts, possibly with new credentials.
	Process string
	Startup Startup

	server server
}

// Startup has the files that kubelet reads when it starts, and the CRI endpoints that its files and flags set.
// The files may have been edited since kubelet started.
type Startup struct {
	// Process is 0 if kubelet is not running.
	Process procfs.Process

	// ConfigFile is kubelet's --config. Like the three paths below, it can be empty.
	ConfigFile string
	// DropInDir is kubelet's --config-dir.
	DropInDir string
	// ArgsFile is the file in which MicroK8s stores kubelet's flags.
	ArgsFile string
	// K3sFile is the config file of k3s or RKE2.
	K3sFile string

	RuntimeEndpoint string
	ImageEndpoint   string
	// ImageEndpointIsFlag is true if a flag sets ImageEndpoint, so kubelet's config files cannot override it.
	ImageEndpointIsFlag bool
	// K3sFlagsHideFile is true if k3s's command line has --kubelet-arg, which can override kubelet-arg in K3sFile.
	K3sFlagsHideFile bool
}

// Find finds the running kubelet, and reads its flags and the current content of its config files.
func Find(ctx context.Context) (Kubelet, error) {
	found, err := findProcess(ctx)
	if err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, err
	}
	return found.read()
}

// FromFiles is like [Find], for a kubelet that is not running and would start with the given
// config file and drop-in directory. Either path can be empty.
func FromFiles(configFile, dropInDir string) (Kubelet, error) {
	return fromArgs([]string{"--config=" + configFile, "--config-dir=" + dropInDir}, "/")
}

// ConfigReader reads and caches the running kubelet's configuration, and reads it again after kubelet restarts.
// The zero value is ready to use.
type ConfigReader struct {
	// mu guards all fields below. No other lock is taken while it is held. Read holds it for the whole call,
	// so concurrent callers wait while Read scans /proc, reads kubelet's files, runs systemctl for k3s
	// (up to systemctlTimeout) and queries /configz over HTTPS (up to configzTimeout).
	mu sync.Mutex
	// process is the kubelet process that was last found.
	process process
	// current is the configuration of process. If it is incomplete, err says why.
	current Kubelet
	err     error
	// nextQuery is the earliest time for the next query of /configz.
	nextQuery time.Time
}

// Read returns kubelet's configuration with the operator's overrides applied. On an error, it also returns
// a usable configuration: the last known or partly read values, or otherwise kubelet's upstream defaults.
func (r *ConfigReader) Read(ctx context.Context, overrides config.Kubelet) (Kubelet, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current.NodeConfig.KubeletRoot == "" {
		r.current.NodeConfig = eviction.DefaultNodeConfig()
	}

	if !r.process.isRunning() {
		found, err := findProcess(ctx)
		if err != nil {
			return r.current.withOverrides(overrides), err
		}
		r.process = found
		r.err = errFilesNotRead
		r.nextQuery = time.Time{}
	}

	// The configuration from /configz is final until kubelet restarts.
	isNewProcess := errors.Is(r.err, errFilesNotRead)
	if isNewProcess || r.current.NodeConfig.Source != sourceConfigz {
		// Kubelet ignores edits of its files until it restarts, so one successful read is enough.
		// k3s is the exception, because it writes kubelet's files after its process has started.
		if r.err != nil || r.process.isK3s() {
			r.current, r.err = r.process.read()
		}
		r.applyConfigzLocked(ctx, overrides)
	}
	return r.current.withOverrides(overrides), r.err
}

// applyConfigzLocked updates r.current from kubelet's /configz, which is more reliable than kubelet's files.
// If the query fails, r.current does not change.
func (r *ConfigReader) applyConfigzLocked(ctx context.Context, overrides config.Kubelet) {
	if time.Now().Before(r.nextQuery) {
		return
	}
	effective, err := queryConfigz(ctx, r.current.withOverrides(overrides))
	if err == nil {
		err = effective.apply(&r.current.NodeConfig, sourceConfigz)
	}
	switch {
	case err == nil:
		r.err = nil
	case errors.Is(err, syscall.ECONNREFUSED):
		// Kubelet is not listening yet. The next Read tries again.
	default:
		log.G(ctx).WithError(err).Debug("cannot read kubelet's /configz; using its flags and config files")
		r.nextQuery = time.Now().Add(configzRetryInterval)
	}
}

// withOverrides applies the [kubelet] section of gpuguard's config. Like kubelet, it uses
// the lower-case hostname if no node name is set.
func (k Kubelet) withOverrides(overrides config.Kubelet) Kubelet {
	hostname, _ := os.Hostname()
	k.NodeConfig.KubeletRoot = cmp.Or(overrides.RootDir, k.NodeConfig.KubeletRoot)
	k.Kubeconfig = cmp.Or(overrides.Kubeconfig, k.Kubeconfig)
	k.NodeName = cmp.Or(overrides.NodeName, strings.ToLower(cmp.Or(k.NodeName, hostname)))
	return k
}
