// Package kubelet reads the settings of the kubelet that runs on this node.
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

// configzRetryInterval paces the requests to a kubelet that has turned one down.
const configzRetryInterval = 10 * time.Minute

var errFilesNotRead = errors.New("kubelet's files are yet to be read")

// ErrNotRunning means that no kubelet process was found.
var ErrNotRunning = errors.New("no kubelet process is running")

// Kubelet is how kubelet is set up.
type Kubelet struct {
	// NodeConfig has the default ImageRoot, which is containerd's to say.
	NodeConfig eviction.NodeConfig
	Kubeconfig string
	NodeName   string
	// Process changes when kubelet restarts, perhaps with new credentials.
	Process string
	Startup Startup

	server server
}

// Startup is where kubelet's settings come from, and what they say of containerd.
// The files may have been edited since it started.
type Startup struct {
	// Process is 0 for a kubelet that does not run.
	Process procfs.Process
	// Any of these can be empty. ArgsFile is MicroK8s's, and K3sFile is k3s's own.
	ConfigFile, DropInDir, ArgsFile, K3sFile string

	RuntimeEndpoint, ImageEndpoint string
	// ImageEndpointIsFlag is set where no file can override it.
	ImageEndpointIsFlag bool
	// K3sFlagsHideFile is set where k3s has --kubelet-arg, which can take the place of those in K3sFile.
	K3sFlagsHideFile bool
}

// Find reads the running kubelet's flags and files as they are now.
func Find(ctx context.Context) (Kubelet, error) {
	found, err := findProcess(ctx)
	if err != nil {
		return Kubelet{NodeConfig: eviction.DefaultNodeConfig()}, err
	}
	return found.read()
}

// FromFiles is [Find] for a kubelet that would start with a main file and drop-ins, either of which can be empty.
func FromFiles(configFile, dropInDir string) (Kubelet, error) {
	return fromArgs([]string{"--config=" + configFile, "--config-dir=" + dropInDir}, "/")
}

// ConfigReader follows kubelet's set-up across its restarts. The zero value is ready.
type ConfigReader struct {
	mu      sync.Mutex
	process process
	// current is what process runs with, and fault why that is incomplete.
	current   Kubelet
	err       error
	nextQuery time.Time
}

// Read returns kubelet's set-up with the operator's settings laid over it. With
// an error it returns what it last knew, or else upstream's defaults.
func (l *ConfigReader) Read(ctx context.Context, overrides config.Kubelet) (Kubelet, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current.NodeConfig.KubeletRoot == "" {
		l.current.NodeConfig = eviction.DefaultNodeConfig()
	}
	if !l.process.isRunning() {
		found, err := findProcess(ctx)
		if err != nil {
			return l.current.withOverrides(overrides), err
		}
		l.process, l.err, l.nextQuery = found, errFilesNotRead, time.Time{}
	}
	// An edit of the files is not in force before a restart, so they are read once.
	// k3s writes them after it has started.
	if l.current.NodeConfig.Source != sourceConfigz || errors.Is(l.err, errFilesNotRead) {
		if l.err != nil || l.process.isK3s() {
			l.current, l.err = l.process.read()
		}
		l.applyConfigzLocked(ctx, overrides)
	}
	return l.current.withOverrides(overrides), l.err
}

// applyConfigzLocked takes kubelet's own word for its settings, if it will give it.
func (l *ConfigReader) applyConfigzLocked(ctx context.Context, overrides config.Kubelet) {
	if time.Now().Before(l.nextQuery) {
		return
	}
	inForce, err := queryConfigz(ctx, l.current.withOverrides(overrides))
	if err == nil {
		err = inForce.apply(&l.current.NodeConfig, sourceConfigz)
	}
	switch {
	case err == nil:
		l.err = nil
	case errors.Is(err, syscall.ECONNREFUSED):
		// Kubelet is yet to listen.
	default:
		log.G(ctx).WithError(err).Debug("kubelet does not serve its settings; going by its files")
		l.nextQuery = time.Now().Add(configzRetryInterval)
	}
}

func (k Kubelet) withOverrides(overrides config.Kubelet) Kubelet {
	hostname, _ := os.Hostname()
	k.NodeConfig.KubeletRoot = cmp.Or(overrides.RootDir, k.NodeConfig.KubeletRoot)
	k.Kubeconfig = cmp.Or(overrides.Kubeconfig, k.Kubeconfig)
	k.NodeName = cmp.Or(overrides.NodeName, strings.ToLower(cmp.Or(k.NodeName, hostname)))
	return k
}
