// Package node runs a program inside a throwaway Kubernetes node: real
// containerd, runc, kubelet and API server, with simulated GPUs.
//
// The program starts itself twice more. The first process stays outside and
// cleans up (launch.go). The second is PID 1 of new PID, mount, network, IPC,
// UTS and cgroup namespaces (init.go). The third starts the node's daemons and
// runs the caller's code beside them. The node has no route out, and the
// machine's root filesystem is read-only in it.
package node

import (
	"context"
	"errors"
	"os"
)

const (
	stageVariable = "GPUGUARD_NODE_STAGE"
	stageInit     = "init"
	stageInside   = "inside"
)

// Kind is a sort of node.
type Kind int

const (
	// Kubernetes has kubelet and an API server, on the cgroup version that the
	// machine's controllers are bound to.
	Kubernetes Kind = iota
	// CgroupV2 has containerd on cgroup v2, whatever the machine runs. It has no
	// kubelet, which needs the controllers.
	CgroupV2
	// VM is a virtual machine with systemd, the systemd cgroup driver, and a
	// kubelet that runs static pods.
	VM
)

// DefaultDiskSize is a hundredth of a 100 GB disk.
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

// ErrMissing marks a prerequisite that the machine lacks.
var ErrMissing = errors.New("missing prerequisite")

// Outside reports whether this is the program as the user started it.
func Outside() bool { return os.Getenv(stageVariable) == "" && os.Getenv(scopeVariable) == "" }

// Main runs body inside a new node, and returns the status to exit with.
func Main(opts Options, body func(context.Context, *Node) int) (int, error) {
	switch os.Getenv(stageVariable) {
	case stageInit:
		return runInit(opts)
	case stageInside:
		ctx := context.Background()
		n, err := start(ctx, opts)
		status := 1
		if err == nil {
			status = body(ctx, n)
		}
		if status != 0 {
			printLogs()
		}
		return status, err
	default:
		if opts.Kind == VM {
			return launchVM(opts)
		}
		return launch(opts)
	}
}
