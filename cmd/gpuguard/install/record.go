package install

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// record is the install record (install.json), which stores what earlier runs did. With it, the installer
// finds the edited files even if containerd and kubelet are not running. It is deleted once an uninstall
// has taken effect in both daemons.
type record struct {
	// Options are the options of the last install.
	Options Options `json:"wish"`
	// Files has every file that the installer has edited, with the part that the file configures.
	Files map[string]Part `json:"files"`
	// Directories are the directories that the installer created for those files.
	Directories []string `json:"directories,omitempty"`
	// ImageEndpoint is the image endpoint that kubelet used before the gate.
	ImageEndpoint string `json:"imageEndpoint,omitempty"`
	// ReplacedJSON is the exact text of that endpoint, with its quotes, if kubelet's config file is JSON.
	ReplacedJSON string `json:"replacedJSON,omitempty"`
}

// loadRecord reads the install record. A missing file gives an empty record.
func loadRecord(path string) (record, error) {
	r, err := statefile.Load[record](path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return r, fmt.Errorf("%w; delete that file, and the installer will use only the markers in the config files", err)
	}
	if r.Files == nil {
		r.Files = map[string]Part{}
	}
	return r, nil
}

// hasFilesOf reports whether the installer has edited any file of the given part.
func (r *record) hasFilesOf(part Part) bool {
	for _, recorded := range r.Files {
		if recorded == part {
			return true
		}
	}
	return false
}
