package journal

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	currentName  = "current.jsonl"
	previousName = "previous.jsonl"

	// maxFileSize bounds each of the two files.
	maxFileSize = 4 << 20
	// maxMessageSize keeps one pod's text from pushing out the others' records.
	maxMessageSize = 2048
)

// Journal is the directory that holds the journal's files.
type Journal string

// Append stores an entry durably. An entry with no time gets the present one.
func (j Journal) Append(entry Entry) error {
	entry.Version = Version
	if entry.Time.IsZero() {
		entry.Time = time.Now()
	}
	entry.Time = entry.Time.UTC()
	if len(entry.Message) > maxMessageSize {
		entry.Message = entry.Message[:maxMessageSize] + "…"
	}
	line, err := json.Marshal(entry)
	if err != nil {
		return err
	}
	file, err := j.appendLine(append(line, '\n'))
	if err != nil {
		return err
	}
	// The lock is free by now: other writers need not wait for the disk.
	return errors.Join(file.Sync(), file.Close())
}

func (j Journal) appendLine(line []byte) (*os.File, error) {
	if err := os.MkdirAll(string(j), 0o700); err != nil {
		return nil, err
	}
	lock, err := j.lock(unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	var size int64
	if info, err := os.Stat(j.path(currentName)); err == nil {
		size = info.Size()
	}
	if size+int64(len(line)) > maxFileSize {
		if err := os.Rename(j.path(currentName), j.path(previousName)); err != nil {
			return nil, err
		}
	}
	file, err := os.OpenFile(j.path(currentName), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	// A write torn by a power cut or a full disk must not swallow this one.
	var last [1]byte
	if n, _ := file.ReadAt(last[:], size-1); n == 1 && last[0] != '\n' {
		line = append([]byte{'\n'}, line...)
	}
	if _, err := file.Write(line); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Read returns every entry in the order of writing, passing over damaged lines.
func (j Journal) Read() ([]Entry, error) {
	lock, err := j.lock(unix.LOCK_SH)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var data []byte
	for _, name := range []string{previousName, currentName} {
		part, err := os.ReadFile(j.path(name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, errors.Join(err, lock.Close())
		}
		data = append(append(data, part...), '\n')
	}
	if err := lock.Close(); err != nil {
		return nil, err
	}
	return decode(data), nil
}

func decode(data []byte) []Entry {
	var entries []Entry
	for line := range bytes.Lines(data) {
		var entry Entry
		if json.Unmarshal(line, &entry) == nil && entry.Version >= 1 {
			entries = append(entries, entry)
		}
	}
	return entries
}

// lock takes the directory's lock, which closing the result releases.
func (j Journal) lock(how int) (*os.File, error) {
	dir, err := os.Open(string(j))
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		return nil, errors.Join(&fs.PathError{Op: "lock", Path: string(j), Err: err}, dir.Close())
	}
	return dir, nil
}

func (j Journal) path(name string) string { return filepath.Join(string(j), name) }
