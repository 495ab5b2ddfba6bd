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

const maxFileSize = 1 << 20

// Part is the program that a file configures.
type Part string

// The parts.
const (
	PartGpuguard   Part = "gpuguard"
	PartContainerd Part = "containerd"
	PartKubelet    Part = "kubelet"
	PartLogind     Part = "logind"
)

// content is a file's. The zero value is no file.
type content struct {
	text   string
	exists bool
}

func readContent(path string) (content, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return content{}, nil
	}
	if err != nil {
		return content{}, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(text) > maxFileSize {
		err = fmt.Errorf("%s: larger than the limit of %d MiB", path, maxFileSize>>20)
	}
	return content{string(text), true}, err
}

// edit is one file as it is, and as it is to be.
type edit struct {
	part          Part
	before, after content
}

// draft is the node's files with edits that are yet to be written.
type draft map[string]edit

func (d draft) read(path string) (content, error) {
	if e, edited := d[path]; edited {
		return e.after, nil
	}
	return readContent(path)
}

// change edits a file. One that does not exist is first made with the given line.
func (d draft) change(part Part, path, firstLine string, change func(text string) (string, error)) error {
	e, edited := d[path]
	if !edited {
		before, err := readContent(path)
		if err != nil {
			return err
		}
		e = edit{part, before, before}
	}
	if !e.after.exists {
		e.after.text = confedit.NewFile(firstLine)
	}
	text, err := change(e.after.text)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if e.after = (content{text, true}); confedit.IsNewFile(text) {
		e.after = content{}
	}
	d[path] = e
	return nil
}

func (d draft) append(part Part, path, firstLine, lines string) error {
	return d.change(part, path, firstLine, func(text string) (string, error) { return confedit.Append(text, lines), nil })
}

// undo takes gpuguard's blocks out of a file, and reports whether it had any.
func (d draft) undo(part Part, path string) (had bool, err error) {
	err = d.change(part, path, "", func(text string) (string, error) {
		had = confedit.HasBlock(text)
		return confedit.Undo(text)
	})
	return had, err
}

// glob is [filepath.Glob] as it will be once the draft is written.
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

// changed lists the files of some parts that differ from what is on disk.
func (d draft) changed(parts ...Part) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(d)), func(path string) bool {
		return d[path].before == d[path].after || !slices.Contains(parts, d[path].part)
	})
}
