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
	// relearnPeriod is how soon the shims follow a kubelet with new settings.
	relearnPeriod     = 30 * time.Second
	containerdTimeout = 2 * time.Second
)

// watchNodeConfig looks again sooner while kubelet or containerd is yet to start.
func (a *agent) watchNodeConfig(ctx context.Context, complete bool) error {
	for pause := time.Second; ; pause = min(2*pause, relearnPeriod) {
		if complete {
			pause = relearnPeriod
		}
		if !clock.Sleep(ctx, pause) {
			return nil
		}
		complete = a.refreshNodeConfig(ctx)
	}
}

// refreshNodeConfig publishes kubelet's set-up for the shims, and reports whether it found all of it.
func (a *agent) refreshNodeConfig(ctx context.Context) bool {
	settings := a.config.Current(ctx)
	found, kubeletErr := a.kubeletReader.Read(ctx, settings.Kubelet)
	imageRoot, containerdErr := queryImageRoot(ctx, settings.Containerd.Address)
	err := errors.Join(kubeletErr, containerdErr)

	a.mu.Lock()
	defer a.mu.Unlock()
	if found.NodeConfig.ImageRoot = imageRoot; containerdErr != nil {
		found.NodeConfig.ImageRoot = eviction.LoadNodeConfig(paths.NodeConfig).ImageRoot
	}
	if reflect.DeepEqual(found, a.kubelet) {
		return err == nil
	}
	logger := log.G(ctx).WithFields(log.Fields{"node": found.NodeName, "thresholds": found.NodeConfig.Thresholds})
	if err != nil {
		logger.WithError(err).Warn("assuming upstream's defaults for what is not known of the node")
	} else {
		logger.Info("read kubelet's settings")
	}
	a.kubelet = found
	if err := statefile.Save(paths.NodeConfig, found.NodeConfig); err != nil {
		logger.WithError(err).Error("the shims will assume upstream's defaults")
	}
	return err == nil
}

func queryImageRoot(ctx context.Context, socket string) (string, error) {
	conn, err := containerd.Dial(socket)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, containerdTimeout)
	defer cancel()
	return containerd.SnapshotRoot(ctx, conn)
}
