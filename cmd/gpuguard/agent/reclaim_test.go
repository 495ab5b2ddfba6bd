package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/internal/eviction"
)

func TestReclaimTracker(t *testing.T) {
	observe := func(available int64) []eviction.Observation {
		threshold := eviction.Threshold{Signal: eviction.NodeFSAvailable}
		return []eviction.Observation{{Resource: eviction.ResourceBytes, Available: available, Level: 5, Threshold: threshold}}
	}
	below, between := observe(4), observe(10)
	reclaiming := []eviction.Signal{eviction.NodeFSAvailable}
	start := time.Now()
	later := start.Add(time.Hour)

	t.Run("a node that never crossed the threshold", func(t *testing.T) {
		assert.Empty(t, (&reclaimTracker{conditionsKnown: true}).update(between, start))
		assert.Empty(t, (&reclaimTracker{}).update(between, start))
	})
	t.Run("a crossing that kubelet did not see", func(t *testing.T) {
		tracker := &reclaimTracker{conditionsKnown: true}
		assert.Equal(t, reclaiming, tracker.update(below, start))
		assert.Equal(t, reclaiming, tracker.update(between, start.Add(time.Second)))
		assert.Empty(t, tracker.update(between, later))
	})
	t.Run("a crossing that the agent did not see", func(t *testing.T) {
		tracker := &reclaimTracker{conditionsKnown: true, conditions: []corev1.NodeConditionType{corev1.NodeDiskPressure}}
		assert.Equal(t, reclaiming, tracker.update(between, start))
	})
	t.Run("without the API server", func(t *testing.T) {
		tracker := &reclaimTracker{}
		tracker.update(below, start)
		assert.Equal(t, reclaiming, tracker.update(between, later))
		assert.Empty(t, tracker.update(nil, later))
		assert.Empty(t, tracker.update(between, later))
	})
}
