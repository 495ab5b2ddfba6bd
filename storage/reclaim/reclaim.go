// Package reclaim calculates how much disk space must be freed for pulls, and chooses the unused images to remove.
package reclaim

import (
	"path"
	"slices"
	"time"

	"github.com/distribution/reference"

	"github.com/gpuguard/gpuguard/storage/ledger"
)

// Image is an image on the node.
type Image struct {
	ID string
	// Names are the image's references, by tag and by digest.
	Names []string
	// Pinned is set if the CRI plugin protects the image from garbage collection.
	Pinned bool
	// InUse is set if a container, a sandbox or a volume uses the image.
	InUse    bool
	LastUsed time.Time
	// Pulled is the time at which the image came to the node.
	Pulled time.Time
	// Local is set if a name of the image was not pulled from a registry, as after an import or a build.
	Local bool
	// Layers are the keys of the image's blobs and snapshots, with the topmost snapshot last.
	Layers []ledger.Key
}

// Name returns the image's first name, or its ID if it has no name.
func (i Image) Name() string {
	if len(i.Names) == 0 {
		return i.ID
	}
	return i.Names[0]
}

// Policy says which unused images must not be removed.
type Policy struct {
	// Keep has patterns, in the syntax of [path.Match], for the names or IDs of images that must not be removed.
	Keep []string
	// KeepUsedAfter protects the images that were used after this time.
	KeepUsedAfter time.Time
	// KeepPulledAfter protects the images that came to the node after this time.
	KeepPulledAfter time.Time
	// Named protects the images with these names or IDs.
	Named map[string]bool
	// Wanted has the layers that the pulls in progress need. Removing an image does not free these layers.
	Wanted map[ledger.Key]bool
}

// protects reports whether the image must not be removed.
func (p Policy) protects(image Image) bool {
	recent := image.LastUsed.After(p.KeepUsedAfter) || image.Pulled.After(p.KeepPulledAfter)
	named := p.Named[image.ID] || slices.ContainsFunc(image.Names, func(name string) bool { return p.Named[name] })
	return image.Pinned || image.InUse || image.Local || recent || named || p.Keeps(image)
}

// Keeps reports whether a pattern in Keep matches the image.
func (p Policy) Keeps(image Image) bool {
	return slices.ContainsFunc(image.Names, p.matchesKeep) || p.matchesKeep(image.ID)
}

// matchesKeep reports whether a pattern in Keep matches an image name. It tries the fully qualified name
// and the short name, such as "ubuntu:24.04", each with and without the tag or digest.
func (p Policy) matchesKeep(name string) bool {
	forms := []string{name}
	if named, err := reference.ParseNamed(name); err == nil {
		forms = append(forms, named.Name(), reference.FamiliarName(named), reference.FamiliarString(named))
	}
	for _, form := range forms {
		for _, pattern := range p.Keep {
			if matchesPathOrParent(path.Clean(pattern), form) {
				return true
			}
		}
	}
	return false
}

// matchesPathOrParent reports whether a pattern matches a name or one of its parent paths. So a pattern
// that matches "example.com/ml" covers every repository below that path.
func matchesPathOrParent(pattern, name string) bool {
	for name != "." && name != "/" {
		if matched, _ := path.Match(pattern, name); matched {
			return true
		}
		name = path.Dir(name)
	}
	return false
}

// Step is the removal of one image.
type Step struct {
	Image Image
	// Frees has the layers that this step frees, provided that all earlier steps are done.
	Frees []ledger.Key
}

// Steps returns the images that may be removed, least recently used first. It leaves out an image if
// none of its layers can be freed, because protected images or pulls in progress need all of them.
func Steps(images []Image, policy Policy) []Step {
	// retained has the layers of the images that stay on the node.
	retained := map[ledger.Key]bool{}
	var candidates []Image
	for _, image := range images {
		if !policy.protects(image) {
			candidates = append(candidates, image)
			continue
		}
		for _, key := range image.Layers {
			retained[key] = true
		}
	}

	canFree := func(key ledger.Key) bool {
		return !retained[key] && !policy.Wanted[key]
	}
	candidates = slices.DeleteFunc(candidates, func(image Image) bool {
		return !slices.ContainsFunc(image.Layers, canFree)
	})
	slices.SortStableFunc(candidates, func(a, b Image) int {
		return a.LastUsed.Compare(b.LastUsed)
	})

	// A shared layer is freed only when the last image that has it is removed. So go through the steps
	// backwards, and treat the layers of each step as retained for all earlier steps.
	steps := make([]Step, len(candidates))
	for i, image := range slices.Backward(candidates) {
		steps[i].Image = image
		for _, key := range image.Layers {
			if canFree(key) {
				steps[i].Frees = append(steps[i].Frees, key)
				retained[key] = true
			}
		}
	}

	postponeEmptySteps(steps)
	return steps
}

// postponeEmptySteps moves each step that frees nothing to just before the first later step that frees one of
// its image's layers. The image is then not removed earlier than necessary. Such a later step always exists,
// because every image in steps has a layer that some step frees.
func postponeEmptySteps(steps []Step) {
	for i, step := range slices.Backward(steps) {
		if len(step.Frees) > 0 {
			continue
		}
		next := i + slices.IndexFunc(steps[i:], func(later Step) bool {
			return later.freesLayerOf(step.Image)
		})
		copy(steps[i:], steps[i+1:next])
		steps[next-1] = step
	}
}

func (s Step) freesLayerOf(image Image) bool {
	return slices.ContainsFunc(s.Frees, func(key ledger.Key) bool {
		return slices.Contains(image.Layers, key)
	})
}
