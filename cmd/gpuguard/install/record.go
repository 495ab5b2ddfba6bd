package install

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/gpuguard/gpuguard/internal/statefile"
)

// record is what earlier runs have done. It lasts until a removal is in force,
// and leads to the files also when nothing runs that could name them.
type record struct {
	Options Options `json:"wish"`
	// Files are those that have had lines of the installer's.
	Files map[string]Part `json:"files"`
	// Directories were made for them.
	Directories []string `json:"directories,omitempty"`
	// ImageEndpoint is what kubelet used before the gate, and ReplacedJSON how its file spelt that, if it is JSON.
	ImageEndpoint string `json:"imageEndpoint,omitempty"`
	ReplacedJSON  string `json:"replacedJSON,omitempty"`
}

func loadRecord(path string) (record, error) {
	r, err := statefile.Load[record](path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return r, fmt.Errorf("%w; delete that file to go by the marks in the settings files alone", err)
	}
	if r.Files == nil {
		r.Files = map[string]Part{}
	}
	return r, nil
}

func (r record) has(part Part) bool {
	for _, recorded := range r.Files {
		if recorded == part {
			return true
		}
	}
	return false
}
