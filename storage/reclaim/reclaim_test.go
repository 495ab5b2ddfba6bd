package reclaim

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

var now = time.Unix(1e9, 0)

// image has a layer for each letter, and was last used some hours ago.
func image(id, layers string, hours int) Image {
	image := Image{ID: id, LastUsed: now.Add(-time.Duration(hours) * time.Hour)}
	for _, layer := range layers {
		image.Layers = append(image.Layers, ledger.Key{Digest: string(layer)})
	}
	return image
}

func plan(policy Policy, images ...Image) string {
	policy.Since = now.Add(-time.Minute)
	var text []string
	for _, step := range Steps(images, policy) {
		var freed []string
		for _, key := range step.Frees {
			freed = append(freed, key.Digest)
		}
		text = append(text, fmt.Sprintf("%s:%s", step.Image.ID, strings.Join(freed, "")))
	}
	return strings.Join(text, " ")
}

func TestSteps(t *testing.T) {
	pinned, used := image("pinned", "p", 9), image("used", "au", 9)
	pinned.Pinned, used.InUse = true, true
	assert.Equal(t, "old:o new:n", plan(Policy{}, image("new", "n", 1), image("old", "o", 2)))
	assert.Empty(t, plan(Policy{}, pinned, used, image("recent", "r", 0)))
	assert.Equal(t, "old:o new:an", plan(Policy{}, image("new", "an", 1), image("old", "ao", 2)), "a shared layer goes with its last image")
	assert.Equal(t, "x:x base: derived:ad", plan(Policy{}, image("base", "a", 5), image("x", "x", 4), image("derived", "ad", 3)), "a base goes with what is built on it")
	assert.Equal(t, "old:o", plan(Policy{}, used, image("base", "a", 5), image("old", "ao", 2)), "an image that would free nothing stays")
	assert.Equal(t, "old:o", plan(Policy{Wanted: map[ledger.Key]bool{{Digest: "a"}: true}}, image("base", "a", 5), image("old", "ao", 2)), "a pull stands on it")
}

func TestKeepPatterns(t *testing.T) {
	for name, patterns := range map[string]map[string]bool{
		"docker.io/library/ubuntu:24.04": {"ubuntu": true, "ubuntu:24.*": true, "ubuntu:22.04": false, "docker.io/library/ubuntu": true, "ubu": false},
		"example.com:5000/ml/base/cuda:12": {
			"example.com:5000/*": true, "example.com:5000/ml/": true, "example.com:5000/ml/base/cuda:1?": true, "*/*/*/cuda": true, "*": true,
			"example.com:5000/m": false, "cuda": false,
		},
	} {
		for pattern, want := range patterns {
			assert.Equal(t, want, Policy{Keep: []string{pattern}, Since: now}.protects(Image{Names: []string{name}}), "%s by %s", name, pattern)
		}
	}
}
