package imageservice

import (
	"context"
	"sync"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/storage/gate"
)

// kubernetes is the gate's own way to kubelet and the API server, so that it needs no agent.
type kubernetes struct {
	learner  kubelet.ConfigReader
	warnOnce sync.Once
	clients  kubelet.APIClientCache
}

func (k *kubernetes) facts(ctx context.Context, settings config.Config) eviction.NodeConfig {
	found, err := k.learner.Read(ctx, settings.Kubelet)
	if err != nil && found.NodeConfig.Source == "" && settings.Reserve.Floor == nil {
		k.warnOnce.Do(func() {
			log.G(ctx).WithError(err).Warn("assuming upstream's eviction thresholds; set reserve.floor if they differ")
		})
	}
	return found.NodeConfig
}

func (k *kubernetes) cluster(ctx context.Context, settings config.Config) gate.Cluster {
	found, _ := k.learner.Read(ctx, settings.Kubelet)
	client, err := k.clients.Get(found)
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot reach the API server")
		return nil
	}
	return client
}
