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

	// maxFileSize is the size limit of each of the two files.
	maxFileSize = 4 << 20
	// maxMessageSize limits an entry's message, so that one pod's long messages
	// cannot rotate the entries of other pods out of the journal.
	maxMessageSize = 2048

	// statBlockSize is the unit of the block count that stat(2) returns.
	statBlockSize = 512
)

// Journal is the path of the directory that holds the journal's two files. Entries are appended to
// current.jsonl. When that file is full, it is rotated: it replaces previous.jsonl.
//
// A flock on the directory guards the names and the content of both files, across processes.
// A writer holds it exclusively while it rotates, preallocates and appends, but not during fsync.
// A reader holds it shared while it reads the files, which can be up to 8 MiB.
// [Journal.Tail] creates and preallocates current.jsonl without the flock, which adds no content.
// No other lock is taken while the flock is held.
type Journal string

// normalized returns the entry as it is stored: with the format version, the time in UTC and
// the message truncated to maxMessageSize. An entry with no time gets the current time.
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

// Append writes an entry and syncs it to disk.
func (j Journal) Append(entry Entry) error {
	file, err := j.write(entry)
	if err != nil {
		return err
	}
	return j.commit(file)
}

// write appends an entry, which makes it visible to readers. The caller must pass the returned file to commit.
// The flock is released before write returns, so other writers do not wait for the fsync.
func (j Journal) write(entry Entry) (*os.File, error) {
	line, err := json.Marshal(entry.normalized())
	if err != nil {
		return nil, err
	}
	return j.appendLine(append(line, '\n'))
}

// commit syncs and closes a file that write returned, and syncs the directory. Every step runs even if another fails.
func (j Journal) commit(file *os.File) error {
	syncErr := file.Sync()
	closeErr := file.Close()
	dirErr := j.syncDir()
	return errors.Join(syncErr, closeErr, dirErr)
}

// syncDir syncs the directory, so that a new or rotated file survives a power failure.
func (j Journal) syncDir() error {
	dir, err := os.Open(string(j))
	if err != nil {
		return err
	}
	syncErr := dir.Sync()
	return errors.Join(syncErr, dir.Close())
}

// openCurrent opens the current file for appending, and preallocates its disk blocks.
// The journal must be writable when the disk is full, because a stop for that reason is the most important to record.
func (j Journal) openCurrent() (*os.File, error) {
	file, err := os.OpenFile(j.path(currentName), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err == nil && stat.Blocks*statBlockSize < maxFileSize {
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, maxFileSize)
	}
	return file, nil
}

// appendLine takes the flock, rotates the current file if the line does not fit, and appends the line.
// It returns the open file, which has not been synced.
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
	// A power failure or a full disk can leave an incomplete last line. Start a new line, so this entry stays readable.
	var lastByte [1]byte
	n, _ := file.ReadAt(lastByte[:], size-1)
	if n == 1 && lastByte[0] != '\n' {
		line = append([]byte{'\n'}, line...)
	}
	if _, err := file.Write(line); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Read returns all entries in the order in which they were written. It skips corrupt lines.
func (j Journal) Read() ([]Entry, error) { return j.Since(time.Time{}) }

// Since is like [Journal.Read], but omits the entries whose time is before start.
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
		data = append(data, part...)
		// The file's last line may be incomplete.
		data = append(data, '\n')
	}
	if err := lock.Close(); err != nil {
		return nil, err
	}
	return decode(data, start), nil
}

// decode parses JSON lines. It skips corrupt lines, and entries whose time is before start.
func decode(data []byte, start time.Time) []Entry {
	var entries []Entry
	for line := range bytes.Lines(data) {
		var entry Entry
		if err := json.Unmarshal(line, &entry); err != nil {
			continue
		}
		if entry.Version >= 1 && !entry.Time.Before(start) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// lock takes the flock on the directory; how is unix.LOCK_EX or unix.LOCK_SH. Closing the returned file releases it.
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
