package agent

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const (
	// nodeConfigRefreshInterval is how soon the shims see a change in kubelet's config.
	nodeConfigRefreshInterval = 30 * time.Second
	// nodeConfigFirstBackoff is the delay before the first retry, if the node config is incomplete at startup.
	nodeConfigFirstBackoff = time.Second
	containerdTimeout      = 2 * time.Second
)

// nodeConfig returns the node config that the agent read last.
func (a *agent) nodeConfig() eviction.NodeConfig {
	a.kubeletMu.Lock()
	defer a.kubeletMu.Unlock()
	return a.kubelet.NodeConfig
}

// watchNodeConfig refreshes the node config periodically until ctx ends. complete is the result of
// the first refresh. Until a refresh is complete, the interval starts short and doubles, because
// kubelet or containerd may be about to start.
func (a *agent) watchNodeConfig(ctx context.Context, complete bool) error {
	interval := nodeConfigFirstBackoff
	for {
		if complete {
			interval = nodeConfigRefreshInterval
		}
		if !clock.Sleep(ctx, interval) {
			return nil
		}
		complete = a.refreshNodeConfig(ctx)
		interval = min(2*interval, nodeConfigRefreshInterval)
	}
}

// refreshNodeConfig reads kubelet's config and containerd's image root. If they have changed, it
// writes the node config file, which the shims read. It reports whether both reads succeeded.
func (a *agent) refreshNodeConfig(ctx context.Context) (complete bool) {
	cfg := a.config.Current(ctx)
	current, kubeletErr := a.kubeletReader.Read(ctx, cfg.Kubelet)
	imageRoot, containerdErr := queryImageRoot(ctx, cfg.Containerd.Address)
	readErr := errors.Join(kubeletErr, containerdErr)
	complete = readErr == nil

	a.kubeletMu.Lock()
	defer a.kubeletMu.Unlock()
	if containerdErr != nil {
		imageRoot = eviction.LoadNodeConfig(paths.NodeConfig).ImageRoot
	}
	current.NodeConfig.ImageRoot = imageRoot
	if reflect.DeepEqual(current, a.kubelet) {
		return complete
	}

	logger := log.G(ctx).WithFields(log.Fields{"node": current.NodeName, "thresholds": current.NodeConfig.Thresholds})
	if complete {
		logger.Info("read kubelet's config")
	} else {
		logger.WithError(readErr).Warn("cannot read all of the node config; assuming upstream defaults for unknown values")
	}
	a.kubelet = current
	if err := statefile.Save(paths.NodeConfig, current.NodeConfig); err != nil {
		logger.WithError(err).Error("cannot save the node config; the shims will use an earlier copy or upstream defaults")
	}
	return complete
}

// queryImageRoot returns the directory in which containerd's snapshotter stores images.
func queryImageRoot(ctx context.Context, containerdAddress string) (string, error) {
	conn, err := containerd.Dial(containerdAddress)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, containerdTimeout)
	defer cancel()
	return containerd.SnapshotRoot(ctx, conn)
}
