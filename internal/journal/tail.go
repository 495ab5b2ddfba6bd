package journal

import (
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Tail reads the entries that are written after it was opened.
type Tail struct {
	journal Journal
	// file is the file that was current at the last read. It stays open, so that
	// its remaining entries can still be read after it has been rotated.
	file *os.File
}

// Tail starts to follow the journal from its current end.
func (j Journal) Tail() (*Tail, error) {
	if err := os.MkdirAll(string(j), 0o700); err != nil {
		return nil, err
	}
	// Preallocate the file here and not in Next. The caller calls Next whenever the file
	// changes, and preallocation counts as a change, so it would wake the caller again.
	preallocated, err := j.openCurrent()
	if err != nil {
		return nil, err
	}
	tail := &Tail{journal: j}
	_, err = tail.Next()
	return tail, errors.Join(err, preallocated.Close())
}

// Next returns the entries written since the last call. It does not wait for new entries.
func (t *Tail) Next() ([]Entry, error) {
	lock, err := t.journal.lock(unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	current, err := os.OpenFile(t.journal.path(currentName), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if t.file == nil {
		// This is the first call. Skip the existing entries.
		t.file = current
		_, err := current.Seek(0, io.SeekEnd)
		return nil, err
	}

	data, err := io.ReadAll(t.file)
	if err != nil {
		return decode(data, time.Time{}), errors.Join(err, current.Close())
	}
	if sameFile(t.file, current) {
		return decode(data, time.Time{}), current.Close()
	}

	// The journal has been rotated. Continue with the new file.
	rotated := t.file
	t.file = current
	newData, err := io.ReadAll(current)
	data = slices.Concat(data, []byte{'\n'}, newData)
	return decode(data, time.Time{}), errors.Join(err, rotated.Close())
}

// Close closes the file that is being followed.
func (t *Tail) Close() error { return t.file.Close() }

func sameFile(a, b *os.File) bool {
	infoA, errA := a.Stat()
	infoB, errB := b.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
