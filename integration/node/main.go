// Package node runs a program inside a throwaway Kubernetes node: real
// containerd, runc, kubelet and API server, with simulated GPUs.
//
// The program runs as three processes, each started by the previous one:
//
//  1. The launcher stays on the host and cleans up afterwards (launch.go).
//  2. The init process is PID 1 of new PID, mount, network, IPC, UTS and cgroup
//     namespaces, and sets up the mounts (init.go).
//  3. The third process starts the node's daemons and then runs the caller's
//     code (node.go).
//
// The node has no network route to the outside, and the host's root filesystem
// is read-only in it.
package node

import (
	"context"
	"errors"
	"os"
)

const (
	// stageVariable is the environment variable that says which of the three processes this is. It is unset in the launcher.
	stageVariable = "GPUGUARD_NODE_STAGE"
	stageInit     = "init"
	stageInside   = "inside"
)

// Kind selects how a node runs and which daemons it has.
type Kind int

const (
	// Kubernetes is a node with kubelet and an API server. It uses the cgroup
	// version that the host's controllers are bound to.
	Kubernetes Kind = iota
	// CgroupV2 is a node with containerd on cgroup v2, even if the host uses v1.
	// It has no kubelet, because kubelet needs the controllers.
	CgroupV2
	// VM is a virtual machine with systemd, the systemd cgroup driver, and a
	// kubelet that runs static pods.
	VM
)

// DefaultDiskSize is 1 GB, a hundredth of a 100 GB disk.
const DefaultDiskSize = 1_000_000_000

// Options describes the node that [Main] starts.
type Options struct {
	Kind Kind
	// Bare starts a node without gpuguard, and builds the packages for a test to install.
	// systemd runs containerd and kubelet on such a node.
	Bare bool
	// DiskSize is the size in bytes of the filesystem that containerd and kubelet share.
	// Zero means [DefaultDiskSize]. A [VM] ignores it.
	DiskSize int64
}

// ErrMissing is wrapped by errors that report a prerequisite that the host lacks.
var ErrMissing = errors.New("missing prerequisite")

// Outside reports whether this is the process that the user started, and not a copy that [Main] started.
func Outside() bool { return os.Getenv(stageVariable) == "" && os.Getenv(scopeVariable) == "" }

// Main runs body inside a new node, and returns the status to exit with.
func Main(opts Options, body func(context.Context, *Node) int) (int, error) {
	switch os.Getenv(stageVariable) {
	case stageInit:
		return runInit(opts)
	case stageInside:
		return runInside(opts, body)
	default:
		if opts.Kind == VM {
			return launchVM(opts)
		}
		return launch(opts)
	}
}

// runInside starts the node's daemons and runs body. If either fails, it prints the end of the daemons' logs.
func runInside(opts Options, body func(context.Context, *Node) int) (int, error) {
	ctx := context.Background()
	n, err := start(ctx, opts)
	if err != nil {
		printLogs()
		return 1, err
	}
	status := body(ctx, n)
	if status != 0 {
		printLogs()
	}
	return status, nil
}
