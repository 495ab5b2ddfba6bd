package kubelet

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func readNodeConfig(t *testing.T, content string, args ...string) eviction.NodeConfig {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	k, err := fromArgs(append(args, "--config="+path), "/")
	require.NoError(t, err)
	return k.NodeConfig
}

func TestShutdownGrace(t *testing.T) {
	for content, want := range map[string]time.Duration{
		"{}": 0,
		"{shutdownGracePeriod: 0s, shutdownGracePeriodCriticalPods: 0s}":     0,
		"{shutdownGracePeriod: 2m30s, shutdownGracePeriodCriticalPods: 30s}": 2 * time.Minute,
		`shutdownGracePeriodByPodPriority: [{priority: 1000, shutdownGracePeriodSeconds: 10},
  {priority: 0, shutdownGracePeriodSeconds: 60}, {priority: -5, shutdownGracePeriodSeconds: 1}]`: time.Minute,
		"shutdownGracePeriodByPodPriority: [{priority: 1000, shutdownGracePeriodSeconds: 10}]": 10 * time.Second,
	} {
		assert.Equal(t, want, readNodeConfig(t, content).ShutdownGrace.Duration, content)
	}
}

func TestMinimumReclaimRaisesTheLevelOnlyWhileKubeletIsReclaiming(t *testing.T) {
	const hard = "evictionHard: {nodefs.available: 5%}\n"
	for _, nodeConfig := range []eviction.NodeConfig{
		readNodeConfig(t, hard+"evictionMinimumReclaim: {nodefs.available: 10%}"),
		readNodeConfig(t, hard, "--eviction-minimum-reclaim=imagefs.available=1Gi,nodefs.available=10%"),
	} {
		level, _ := nodeConfig.HighestThreshold(1000, eviction.NodeFSAvailable)
		assert.EqualValues(t, 50, level)

		reclaiming := nodeConfig.WithReclaiming([]eviction.Signal{eviction.NodeFSAvailable})
		level, threshold := reclaiming.HighestThreshold(1000, eviction.NodeFSAvailable)
		assert.EqualValues(t, 150, level)
		assert.Equal(t, "nodefs.available<5% plus a minimum reclaim of 10%", threshold.String())
	}
}

func TestImageCollectionSettings(t *testing.T) {
	defaults := readNodeConfig(t, "{imageGCHighThresholdPercent: 85, imageMinimumGCAge: 2m0s}")
	assert.False(t, defaults.ImageGCOff)
	assert.Zero(t, defaults.ImageMinimumAge)

	for _, nodeConfig := range []eviction.NodeConfig{
		readNodeConfig(t, "{imageGCHighThresholdPercent: 100, imageMinimumGCAge: 1h}"),
		readNodeConfig(t, "{}", "--image-gc-high-threshold=100", "--minimum-image-ttl-duration=1h"),
	} {
		assert.True(t, nodeConfig.ImageGCOff)
		assert.Equal(t, time.Hour, nodeConfig.ImageMinimumAge.Duration)
	}
}
