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
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// ProbeCommand is the hidden gpuguard subcommand that runs [Probe].
const ProbeCommand = "probe-gpus"

// probeRequest is the JSON that the probe process reads from its standard input.
type probeRequest struct {
	// Cgroup is the path of the cgroup that the process joins.
	Cgroup string
	// Nodes maps each minor number to the path of the device node to test.
	Nodes map[uint32]string
}

// runProbe creates a temporary cgroup below parent, calls setUpCgroup on it, and runs a process
// in it. It returns the GPU minor numbers, out of minors, that the process can access.
func runProbe(
	ctx context.Context, parent cgroup.Group, setUpCgroup func(cgroup.Group) error, minors []uint32,
) (accessible []uint32, err error) {
	// The doctor creates its own device nodes, so that it needs no driver. They are under /dev
	// because few other mounts allow device nodes.
	dir, err := os.MkdirTemp("/dev", ".gpuguard-doctor-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	nodes, err := makeDeviceNodes(dir, minors)
	if err != nil {
		return nil, err
	}

	cgroupName := strings.TrimPrefix(filepath.Base(dir), ".")
	group := cgroup.Group{Path: filepath.Join(parent.Path, cgroupName), Unified: parent.Unified}
	if err := os.Mkdir(group.Path, 0o755); err != nil {
		return nil, err
	}
	defer func() {
		removeErr := os.Remove(group.Path)
		err = errors.Join(err, removeErr)
	}()
	if err := setUpCgroup(group); err != nil {
		return nil, err
	}
	return execProbe(ctx, probeRequest{Cgroup: group.Path, Nodes: nodes})
}

// makeDeviceNodes creates an NVIDIA device node in dir for each minor number, and returns their paths.
func makeDeviceNodes(dir string, minors []uint32) (map[uint32]string, error) {
	nodes := map[uint32]string{}
	for _, minor := range minors {
		path := filepath.Join(dir, strconv.Itoa(int(minor)))
		if err := unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(inventory.Major, minor))); err != nil {
			return nil, fmt.Errorf("make a device node: %w", err)
		}
		nodes[minor] = path
	}
	return nodes, nil
}

// execProbe runs [Probe] in a child process, and returns the minor numbers that the child printed.
func execProbe(ctx context.Context, request probeRequest) ([]uint32, error) {
	input, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, "/proc/self/exe", ProbeCommand)
	command.Stdin = bytes.NewReader(input)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("run a process in %s: %w: %s", request.Cgroup, err, bytes.TrimSpace(stderr.Bytes()))
	}

	var accessible []uint32
	err = json.Unmarshal(output, &accessible)
	return accessible, err
}

// Probe is the child process of the fence check. It reads a request from in, joins the requested
// cgroup, and writes the minor numbers that it can access to out. The process joins the cgroup
// only after it has started, so that the cost of loading the program is not charged to a pod.
func Probe(in io.Reader, out io.Writer) error {
	var request probeRequest
	if err := json.NewDecoder(in).Decode(&request); err != nil {
		return err
	}
	// PID 0 means the process that writes it.
	if err := os.WriteFile(filepath.Join(request.Cgroup, "cgroup.procs"), []byte("0"), 0); err != nil {
		return err
	}

	var accessible []uint32
	for minor, path := range request.Nodes {
		// The kernel applies the cgroup's device rules to access(2) as it does to open(2),
		// but access(2) does not wake the GPU.
		err := unix.Access(path, unix.R_OK|unix.W_OK)
		if errors.Is(err, unix.EPERM) {
			continue
		}
		if err != nil {
			return fmt.Errorf("access %s: %w", path, err)
		}
		accessible = append(accessible, minor)
	}
	return json.NewEncoder(out).Encode(accessible)
}
