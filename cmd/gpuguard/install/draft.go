package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/install/confedit"
)

const (
	maxFileSizeMiB = 1
	maxFileSize    = maxFileSizeMiB << 20
)

// Part is the program that a file configures.
type Part string

// The parts. Their values are stored in the install record.
const (
	PartGpuguard   Part = "gpuguard"
	PartContainerd Part = "containerd"
	PartKubelet    Part = "kubelet"
	PartLogind     Part = "logind"
)

// content is the content of a file. The zero value means that the file does not exist.
type content struct {
	text   string
	exists bool
}

// readContent reads a file from disk. A missing file is not an error.
func readContent(path string) (content, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return content{}, nil
	}
	if err != nil {
		return content{}, err
	}
	defer file.Close()

	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		err = fmt.Errorf("%s: larger than the limit of %d MiB", path, maxFileSizeMiB)
	}
	return content{text: string(data), exists: true}, err
}

// edit is the planned change to one file.
type edit struct {
	part Part
	// before is the content on disk when the plan was made.
	before content
	// after is the content to write.
	after content
}

func (e edit) changed() bool {
	return e.before != e.after
}

// draft is an in-memory overlay of the node's files. It maps a path to the edit planned for that file.
// A file without an entry is read from disk.
type draft map[string]edit

// read returns the content that a file will have once the draft is written.
func (d draft) read(path string) (content, error) {
	if e, ok := d[path]; ok {
		return e.after, nil
	}
	return readContent(path)
}

// change applies transform to a file's text in the draft. A file that does not exist starts with
// firstLine, marked as created by the installer. If only that line remains, the file is deleted.
func (d draft) change(part Part, path, firstLine string, transform func(text string) (string, error)) error {
	e, ok := d[path]
	if !ok {
		onDisk, err := readContent(path)
		if err != nil {
			return err
		}
		e = edit{part: part, before: onDisk, after: onDisk}
	}
	if !e.after.exists {
		e.after.text = confedit.NewFile(firstLine)
	}

	text, err := transform(e.after.text)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}

	if confedit.IsNewFile(text) {
		e.after = content{}
	} else {
		e.after = content{text: text, exists: true}
	}
	d[path] = e
	return nil
}

// appendBlock adds lines to the end of a file, as a marked block. See [draft.change] for firstLine.
func (d draft) appendBlock(part Part, path, firstLine, lines string) error {
	return d.change(part, path, firstLine, func(text string) (string, error) {
		return confedit.Append(text, lines), nil
	})
}

// removeBlocks removes the installer's blocks from a file, and reports whether the file had any.
func (d draft) removeBlocks(part Part, path string) (bool, error) {
	var hadBlock bool
	err := d.change(part, path, "", func(text string) (string, error) {
		hadBlock = confedit.HasBlock(text)
		return confedit.Undo(text)
	})
	return hadBlock, err
}

// glob returns what [filepath.Glob] will return once the draft is written.
func (d draft) glob(pattern string) ([]string, error) {
	matches, err := filepath.Glob(pattern)
	for path, e := range d {
		matches = slices.DeleteFunc(matches, func(match string) bool { return match == path })
		if matched, _ := filepath.Match(pattern, path); matched && e.after.exists {
			matches = append(matches, path)
		}
	}
	slices.Sort(matches)
	return matches, err
}

// changedPaths returns the sorted paths of the files that the draft changes for the given parts.
func (d draft) changedPaths(parts ...Part) []string {
	var changed []string
	for _, path := range slices.Sorted(maps.Keys(d)) {
		e := d[path]
		if e.changed() && slices.Contains(parts, e.part) {
			changed = append(changed, path)
		}
	}
	return changed
}

// missingDirs returns the directories that must be created to write the draft, possibly with duplicates.
func (d draft) missingDirs() []string {
	var dirs []string
	for path, e := range d {
		if e.after.exists {
			dirs = append(dirs, missingParentDirs(path)...)
		}
	}
	return dirs
}
