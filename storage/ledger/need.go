package ledger

import "github.com/gpuguard/gpuguard/internal/eviction"

// Key identifies a blob or a snapshot. Pulls that share a layer use the same keys for it,
// because containerd writes the layer only once.
type Key struct {
	// Snapshot is set if Digest is the chain ID of a snapshot. Otherwise Digest is the digest of a blob.
	Snapshot bool
	Digest   string
	// AnyNamespace is set for a snapshot whose containerd namespace is not known.
	AnyNamespace bool
}

// Item is an amount of space on one filesystem, usually for one blob or one snapshot.
type Item struct {
	Device eviction.FilesystemID
	Bytes  int64
	Inodes int64
}

// Need is a set of blobs and snapshots with their sizes, such as everything that one pull will write.
type Need map[Key]Item

// Union merges needs into a new Need. An item that is in several needs counts once, with the largest of its sizes.
func Union(needs ...Need) Need {
	union := Need{}
	for _, need := range needs {
		for key, item := range need {
			union[key] = Item{
				Device: item.Device,
				Bytes:  max(item.Bytes, union[key].Bytes),
				Inodes: max(item.Inodes, union[key].Inodes),
			}
		}
	}
	return union
}

// On returns the sum of the items that are on the given filesystem.
func (n Need) On(device eviction.FilesystemID) Item {
	total := Item{Device: device}
	for _, item := range n {
		if item.Device == device {
			total.Bytes += item.Bytes
			total.Inodes += item.Inodes
		}
	}
	return total
}
