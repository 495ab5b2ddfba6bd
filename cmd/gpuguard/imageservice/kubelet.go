package imageservice

import (
	"context"
	"sync"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/storage/gate"
)

// kubeletReader gives the gate kubelet's config and an API server client. The gate reads
// both itself, so that it works while the agent is down.
type kubeletReader struct {
	configReader kubelet.ConfigReader
	clients      kubelet.APIClientCache
	warnOnce     sync.Once
}

// nodeConfig returns kubelet's config. If that cannot be read, it returns the last known config,
// or else Kubernetes' defaults.
func (r *kubeletReader) nodeConfig(ctx context.Context, cfg config.Config) eviction.NodeConfig {
	found, err := r.configReader.Read(ctx, cfg.Kubelet)
	usesDefaultThresholds := found.NodeConfig.Source == "" && cfg.Reserve.Floor == nil
	if err != nil && usesDefaultThresholds {
		r.warnOnce.Do(func() {
			log.G(ctx).WithError(err).Warn("assuming kubelet's default eviction thresholds; set reserve.floor if they differ")
		})
	}
	// Only the agent tracks whether kubelet is reclaiming.
	return found.NodeConfig.WithReclaiming(eviction.LoadNodeConfig(paths.NodeConfig).ReclaimingSignals())
}

// cluster returns an API server client, or nil if kubelet's credentials cannot be used.
func (r *kubeletReader) cluster(ctx context.Context, cfg config.Config) gate.Cluster {
	client, err := r.client(ctx, cfg)
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot create an API server client")
		return nil
	}
	return client
}

func (r *kubeletReader) client(ctx context.Context, cfg config.Config) (*kubeapi.Client, error) {
	found, _ := r.configReader.Read(ctx, cfg.Kubelet)
	return r.clients.Get(found)
}
