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

// newImage returns an image that has one layer for each letter of layers.
func newImage(id, layers string, hoursSinceUse int) Image {
	image := Image{ID: id, LastUsed: now.Add(-time.Duration(hoursSinceUse) * time.Hour)}
	for _, layer := range layers {
		image.Layers = append(image.Layers, ledger.Key{Digest: string(layer)})
	}
	return image
}

// describeSteps returns the result of [Steps] as text, with "IMAGE:FREED_LAYERS" for each step.
func describeSteps(policy Policy, images ...Image) string {
	policy.KeepUsedAfter = now.Add(-time.Minute)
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
	pinned := newImage("pinned", "p", 9)
	pinned.Pinned = true
	used := newImage("used", "au", 9)
	used.InUse = true

	tests := map[string]struct {
		policy Policy
		images []Image
		want   string
	}{
		"the least recently used image is first": {
			images: []Image{newImage("new", "n", 1), newImage("old", "o", 2)},
			want:   "old:o new:n",
		},
		"pinned, used and recent images stay": {
			images: []Image{pinned, used, newImage("recent", "r", 0)},
			want:   "",
		},
		"a shared layer is freed with the last image that has it": {
			images: []Image{newImage("new", "an", 1), newImage("old", "ao", 2)},
			want:   "old:o new:an",
		},
		"a base image is removed just before the image that is built on it": {
			images: []Image{newImage("base", "a", 5), newImage("x", "x", 4), newImage("derived", "ad", 3)},
			want:   "x:x base: derived:ad",
		},
		"an image stays if removing it would free nothing": {
			images: []Image{used, newImage("base", "a", 5), newImage("old", "ao", 2)},
			want:   "old:o",
		},
		"an image stays if a pull needs all of its layers": {
			policy: Policy{Wanted: map[ledger.Key]bool{{Digest: "a"}: true}},
			images: []Image{newImage("base", "a", 5), newImage("old", "ao", 2)},
			want:   "old:o",
		},
	}
	for name, tc := range tests {
		assert.Equal(t, tc.want, describeSteps(tc.policy, tc.images...), name)
	}
}

func TestPolicyProtectsImagesThatMatchKeep(t *testing.T) {
	// For each image name, the patterns and whether they match.
	tests := map[string]map[string]bool{
		"docker.io/library/ubuntu:24.04": {
			"ubuntu":                   true,
			"ubuntu:24.*":              true,
			"ubuntu:22.04":             false,
			"docker.io/library/ubuntu": true,
			"ubu":                      false,
		},
		"example.com:5000/ml/base/cuda:12": {
			"example.com:5000/*":               true,
			"example.com:5000/ml/":             true,
			"example.com:5000/ml/base/cuda:1?": true,
			"*/*/*/cuda":                       true,
			"*":                                true,
			"example.com:5000/m":               false,
			"cuda":                             false,
		},
	}
	for name, patterns := range tests {
		for pattern, want := range patterns {
			policy := Policy{Keep: []string{pattern}, KeepUsedAfter: now}
			assert.Equal(t, want, policy.protects(Image{Names: []string{name}}), "image %s, pattern %s", name, pattern)
		}
	}
}
