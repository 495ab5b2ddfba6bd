package journal

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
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

// normalized returns the entry as it is stored. One with no time gets the present one.
func (e Entry) normalized() Entry {
	e.Version = Version
	if e.Time.IsZero() {
		e.Time = time.Now()
	}
	e.Time = e.Time.UTC()
	if len(e.Message) > maxMessageSize {
		e.Message = strings.ToValidUTF8(e.Message[:maxMessageSize], "") + "…"
	}
	return e
}

// Append stores an entry durably.
func (j Journal) Append(entry Entry) error {
	file, err := j.write(entry)
	if err != nil {
		return err
	}
	return j.commit(file)
}

// write makes an entry visible to readers. The lock is free when it returns, so
// other writers need not wait for the disk.
func (j Journal) write(entry Entry) (*os.File, error) {
	line, err := json.Marshal(entry.normalized())
	if err != nil {
		return nil, err
	}
	return j.appendLine(append(line, '\n'))
}

func (j Journal) commit(file *os.File) error {
	return errors.Join(file.Sync(), file.Close(), j.syncDir())
}

// syncDir makes a new or rotated file outlast a power cut.
func (j Journal) syncDir() error {
	dir, err := os.Open(string(j))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// openCurrent claims the file's blocks ahead of need: the stop that most wants
// recording is the one for a full disk.
func (j Journal) openCurrent() (*os.File, error) {
	file, err := os.OpenFile(j.path(currentName), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if unix.Fstat(int(file.Fd()), &stat) == nil && stat.Blocks*512 < maxFileSize {
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, maxFileSize)
	}
	return file, nil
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
	file, err := j.openCurrent()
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
func (j Journal) Read() ([]Entry, error) { return j.Since(time.Time{}) }

// Since is [Journal.Read] without the entries from before a time.
func (j Journal) Since(start time.Time) ([]Entry, error) {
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
	return decode(data, start), nil
}

func decode(data []byte, start time.Time) []Entry {
	var entries []Entry
	for line := range bytes.Lines(data) {
		var entry Entry
		if json.Unmarshal(line, &entry) == nil && entry.Version >= 1 && !entry.Time.Before(start) {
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
