package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// ProbeCommand is the hidden command of the doctor's own program that runs [Probe].
const ProbeCommand = "probe-gpus"

// probeRequest is what a probe is told once it has started.
type probeRequest struct {
	Cgroup string
	// Nodes are device files by their minors.
	Nodes map[uint32]string
}

// probe returns the minors that a process reaches from a new cgroup below parent, once prepare has had that.
func probe(ctx context.Context, parent cgroup.Group, prepare func(cgroup.Group) error, minors []uint32) (reached []uint32, err error) {
	// The nodes are the doctor's own, so that it needs no driver. Few other places allow them.
	dir, err := os.MkdirTemp("/dev", ".gpuguard-doctor-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	group := cgroup.Group{Path: filepath.Join(parent.Path, filepath.Base(dir)[1:]), Unified: parent.Unified}
	request := probeRequest{Cgroup: group.Path, Nodes: map[uint32]string{}}
	for _, minor := range minors {
		request.Nodes[minor] = filepath.Join(dir, strconv.Itoa(int(minor)))
		if err := unix.Mknod(request.Nodes[minor], unix.S_IFCHR|0o600, int(unix.Mkdev(inventory.Major, minor))); err != nil {
			return nil, fmt.Errorf("make a device node: %w", err)
		}
	}
	if err := os.Mkdir(group.Path, 0o755); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.Remove(group.Path)) }()
	input, err := json.Marshal(request)
	if err := errors.Join(err, prepare(group)); err != nil {
		return nil, err
	}
	var complaint bytes.Buffer
	command := exec.CommandContext(ctx, "/proc/self/exe", ProbeCommand)
	command.Stdin, command.Stderr = bytes.NewReader(input), &complaint
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("run a process in %s: %w: %s", group.Path, err, bytes.TrimSpace(complaint.Bytes()))
	}
	return reached, json.Unmarshal(output, &reached)
}

// Probe is the other end of probe. It joins the cgroup only once it has loaded, so that a pod is not charged for that.
func Probe(in io.Reader, out io.Writer) error {
	var request probeRequest
	if err := json.NewDecoder(in).Decode(&request); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(request.Cgroup, "cgroup.procs"), []byte("0"), 0); err != nil {
		return err
	}
	var reached []uint32
	for minor, path := range request.Nodes {
		// The kernel judges this as it does an open, but wakes no GPU.
		switch err := unix.Access(path, unix.R_OK|unix.W_OK); {
		case err == nil:
			reached = append(reached, minor)
		case !errors.Is(err, unix.EPERM):
			return fmt.Errorf("access %s: %w", path, err)
		}
	}
	return json.NewEncoder(out).Encode(reached)
}
