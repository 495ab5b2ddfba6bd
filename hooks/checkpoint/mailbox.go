package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/hooks/checkpoint/sequence"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/statefile"
)

const (
	// mailboxMount is where a workload finds its mailbox.
	mailboxMount = "/run/gpuguard"
	messageName  = "notice.json"
	doneName     = "done"

	messageVersion = 1
	// spareMessages is enough for a message and one update of it.
	spareMessages = 2
	// pipeCapacity is Linux's default, so that one read empties the FIFO.
	pipeCapacity = 64 << 10
)

// message is notice.json.
type message struct {
	Version int `json:"version"`
	// Kind is "stop", "notice" or "warning".
	Kind   string         `json:"kind"`
	Source string         `json:"source"`
	Cause  journal.Cause  `json:"cause"`
	Detail journal.Detail `json:"detail,omitempty"`
	Reason string         `json:"reason"`
	// Explanation comes up to 2 s after the signal, and only for some stops.
	Explanation string    `json:"explanation,omitempty"`
	Deadline    time.Time `json:"deadline,omitzero"`
}

// mailbox is the directory through which the shim and one container talk. It
// lies in the bundle, which containerd removes however the container ends.
type mailbox struct {
	dir  string
	fifo *os.File
	conn syscall.RawConn
	// spares lets notice.json be written when /run is full.
	spares statefile.Spares
}

func openMailbox(bundle string) (*mailbox, error) {
	dir := filepath.Join(bundle, "gpuguard")
	fifoPath := filepath.Join(dir, doneName)
	// The workload may run as any user, whatever the shim's umask.
	err := errors.Join(os.Mkdir(dir, 0o700), os.Chmod(dir, 0o755), unix.Mkfifo(fifoPath, 0o600), os.Chmod(fifoPath, 0o622))
	if err != nil {
		return nil, err
	}
	spares := statefile.Spares(filepath.Join(bundle, "gpuguard-spares"))
	if err := spares.Fill(spareMessages); err != nil {
		return nil, err
	}
	// Being a writer too, the shim never reads end-of-file.
	fifo, err := os.OpenFile(fifoPath, os.O_RDWR|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	conn, err := fifo.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, fifo.Close())
	}
	return &mailbox{dir: dir, fifo: fifo, conn: conn, spares: spares}, nil
}

// canMountMailbox refuses where a volume is in the way: runc cannot make a
// mount point on a read-only one, and a shared one would carry the mount to
// the host, over gpuguard's own directory.
func canMountMailbox(spec *specs.Spec) bool {
	return !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool {
		dest := path.Join("/", m.Destination)
		return (dest == "/run" || dest == "/var/run") && slices.ContainsFunc(m.Options, func(option string) bool {
			return option == "ro" || option == "rro" || option == "rshared"
		})
	})
}

// mount is read-only, which does not keep the workload from writing to a FIFO.
func (m *mailbox) mount() specs.Mount {
	return specs.Mount{
		Destination: mailboxMount,
		Type:        "bind",
		Source:      m.dir,
		Options:     []string{"rbind", "rprivate", "ro", "nosuid", "nodev", "noexec"},
	}
}

func (m *mailbox) post(msg message) error {
	msg.Version, msg.Deadline = messageVersion, msg.Deadline.UTC()
	// People read it too, and thresholds have a "<".
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(msg); err != nil {
		return err
	}
	return m.spares.Replace(filepath.Join(m.dir, messageName), data.Bytes(), 0o644)
}

func (m *mailbox) clear() error {
	if err := os.Remove(filepath.Join(m.dir, messageName)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// await blocks until the workload has written, and reports false once the mailbox
// is closed. It reads nothing: take does, under the supervisor's lock, so that
// a word written just before an exit is never in transit when the exit is classified.
func (m *mailbox) await() bool {
	return m.conn.Read(func(fd uintptr) bool { return pending(fd) > 0 }) == nil
}

func pending(fd uintptr) int {
	size, _ := unix.IoctlGetInt(int(fd), unix.TIOCINQ)
	return size
}

// words has the words with which a workload describes its own work.
var words = map[string]sequence.Word{"finished": sequence.Finished, "interrupted": sequence.Unfinished}

// take empties the FIFO without blocking, and returns the last of the words in it.
func (m *mailbox) take() (wrote bool, last sequence.Word) {
	var buffer []byte
	n := 0
	_ = m.conn.Control(func(fd uintptr) {
		buffer = make([]byte, min(pending(fd), pipeCapacity))
		n, _ = unix.Read(int(fd), buffer)
	})
	for field := range bytes.FieldsSeq(buffer[:max(n, 0)]) {
		if word, known := words[string(field)]; known {
			last = word
		}
	}
	return n > 0, last
}
