package agent

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const (
	// nodeConfigRefreshInterval is how soon the shims see the config of a restarted kubelet.
	// A refresh is cheap as long as the same kubelet process is running.
	nodeConfigRefreshInterval = 2 * time.Second
	// imageRootLifetime is how long containerd's answer about its image root is used.
	imageRootLifetime = 30 * time.Second
	containerdTimeout = 2 * time.Second
)

// nodeConfig returns the node config that the agent read last.
func (a *agent) nodeConfig() eviction.NodeConfig {
	a.kubeletMu.Lock()
	defer a.kubeletMu.Unlock()
	return a.kubelet.NodeConfig
}

// nodeConfigRefresher keeps the agent's copy of the node config and the files in /run up to date.
// It is not safe for concurrent use.
type nodeConfigRefresher struct {
	agent         *agent
	kubeletReader kubelet.ConfigReader
	reclaim       reclaimTracker
	// imageRootRead is the last time at which containerd reported its image root.
	imageRootRead time.Time
	// saveFailing keeps a series of failures from being logged more than once.
	saveFailing bool
}

// run refreshes the node config periodically until ctx ends.
func (r *nodeConfigRefresher) run(ctx context.Context) {
	for clock.Sleep(ctx, nodeConfigRefreshInterval) {
		r.refresh(ctx)
	}
}

// refresh reads kubelet's config and containerd's image root, and publishes them.
func (r *nodeConfigRefresher) refresh(ctx context.Context) {
	a := r.agent
	cfg := a.config.Current(ctx)
	current, kubeletErr := r.kubeletReader.Read(ctx, cfg.Kubelet)
	imageRoot, containerdErr := r.imageRoot(ctx, cfg.Containerd.Address)
	current.NodeConfig.ImageRoot = imageRoot
	current.NodeConfig = current.NodeConfig.WithReclaiming(r.reclaim.signals(ctx, current.NodeConfig, a.nodePressure))

	a.kubeletMu.Lock()
	changed := !reflect.DeepEqual(current, a.kubelet)
	a.kubelet = current
	a.kubeletMu.Unlock()

	if changed {
		logger := log.G(ctx).WithFields(log.Fields{"node": current.NodeName, "thresholds": current.NodeConfig.Thresholds})
		if readErr := errors.Join(kubeletErr, containerdErr); readErr == nil {
			logger.Info("read kubelet's config")
		} else {
			logger.WithError(readErr).Warn("cannot read all of the node config; assuming upstream defaults for unknown values")
		}
	}

	saveErr := errors.Join(saveNodeConfig(paths.NodeConfig, current.NodeConfig), notice.Store(paths.Notices).ReserveSpace())
	if saveErr != nil && !r.saveFailing {
		log.G(ctx).WithError(saveErr).Error("cannot update the files that the shims read; retrying")
	}
	r.saveFailing = saveErr != nil
}

// saveNodeConfig writes the node config file, unless the file already has that content.
// It compares with the file, so that a file that is missing or damaged is written again.
func saveNodeConfig(path string, nodeConfig eviction.NodeConfig) error {
	stored, err := statefile.Load[eviction.NodeConfig](path)
	if err == nil && reflect.DeepEqual(stored, nodeConfig) {
		return nil
	}
	return statefile.Save(path, nodeConfig)
}

// imageRoot returns the directory in which containerd's snapshotter stores images.
// On an error, it also returns the last known directory.
func (r *nodeConfigRefresher) imageRoot(ctx context.Context, containerdAddress string) (string, error) {
	known := r.agent.nodeConfig().ImageRoot
	if time.Since(r.imageRootRead) < imageRootLifetime {
		return known, nil
	}
	conn, err := containerd.Dial(containerdAddress)
	if err != nil {
		return known, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, containerdTimeout)
	defer cancel()
	root, err := containerd.SnapshotRoot(ctx, conn)
	if err != nil {
		return known, err
	}
	r.imageRootRead = time.Now()
	return root, nil
}
