// Package reclaim chooses the unused images that make room for a pull.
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
	ID            string
	Names         []string
	Pinned, InUse bool
	LastUsed      time.Time
	// Layers are its blobs and snapshots, with the topmost snapshot last.
	Layers []ledger.Key
}

// Name returns what people call the image.
func (i Image) Name() string {
	if len(i.Names) == 0 {
		return i.ID
	}
	return i.Names[0]
}

// Policy says which unused images stay.
type Policy struct {
	// Keep holds patterns for [path.Match].
	Keep []string
	// An image that was used after Since stays.
	Since time.Time
	// Wanted are the layers of the pulls in flight.
	Wanted map[ledger.Key]bool
}

func (p Policy) protects(image Image) bool {
	return image.Pinned || image.InUse || image.LastUsed.After(p.Since) ||
		slices.ContainsFunc(append(image.Names[:len(image.Names):len(image.Names)], image.ID), p.matchesKeep)
}

// keeps matches a name in full and as people write it, with and without its tag.
func (p Policy) matchesKeep(name string) bool {
	forms := []string{name}
	if named, err := reference.ParseNamed(name); err == nil {
		forms = append(forms, named.Name(), reference.FamiliarName(named), reference.FamiliarString(named))
	}
	for _, form := range forms {
		// A pattern that matches a directory of repositories covers all below it.
		for ; form != "." && form != "/"; form = path.Dir(form) {
			if slices.ContainsFunc(p.Keep, func(pattern string) bool { matched, _ := path.Match(path.Clean(pattern), form); return matched }) {
				return true
			}
		}
	}
	return false
}

// Step is the removal of one image.
type Step struct {
	Image Image
	// Frees are the layers that no other image holds, once the earlier steps are done.
	Frees []ledger.Key
}

// Steps returns the images that may go, least recently used first. It leaves
// out those whose layers all stay in any case.
func Steps(images []Image, policy Policy) []Step {
	held := map[ledger.Key]bool{}
	var unused []Image
	for _, image := range images {
		if !policy.protects(image) {
			unused = append(unused, image)
			continue
		}
		for _, key := range image.Layers {
			held[key] = true
		}
	}
	stays := func(key ledger.Key) bool { return held[key] || policy.Wanted[key] }
	unused = slices.DeleteFunc(unused, func(image Image) bool {
		return !slices.ContainsFunc(image.Layers, func(k ledger.Key) bool { return !stays(k) })
	})
	slices.SortStableFunc(unused, func(a, b Image) int { return a.LastUsed.Compare(b.LastUsed) })

	// A shared layer is freed with the last of its images.
	steps := make([]Step, len(unused))
	for i, image := range slices.Backward(unused) {
		steps[i].Image = image
		for _, key := range image.Layers {
			if !stays(key) {
				steps[i].Frees, held[key] = append(steps[i].Frees, key), true
			}
		}
	}
	// One that frees nothing yet waits until the first of its layers can go.
	for i := range slices.Backward(steps) {
		if step := steps[i]; len(step.Frees) == 0 {
			next := i + slices.IndexFunc(steps[i:], func(later Step) bool {
				return slices.ContainsFunc(later.Frees, func(key ledger.Key) bool { return slices.Contains(step.Image.Layers, key) })
			})
			copy(steps[i:], steps[i+1:next])
			steps[next-1] = step
		}
	}
	return steps
}
