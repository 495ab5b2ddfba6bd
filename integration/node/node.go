package node

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	typedresourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

const (
	// Name is the node's name.
	Name = "gpu-node"
	// nodeIP is the node's address, on an interface that exists only in the node's network namespace.
	nodeIP = "10.200.0.1"
)

// Runtime is the name of a containerd runtime handler, and of the RuntimeClass that selects it.
type Runtime string

const (
	// Stock is containerd's own runc shim.
	Stock Runtime = "runc"
	// Guarded is the gpuguard shim, registered as the README describes.
	Guarded Runtime = "gpuguard"
	// GuardedByType is the gpuguard shim, registered with its own runtime_type instead of a runtime_path.
	GuardedByType Runtime = "gpuguard-by-type"
	// StockNVIDIA is [Stock] with nvidia-container-runtime instead of runc.
	StockNVIDIA Runtime = "nvidia"
	// GuardedNVIDIA is [Guarded] with nvidia-container-runtime instead of runc.
	GuardedNVIDIA Runtime = "gpuguard-nvidia"
)

// Node is a running test node.
type Node struct {
	Registry *registry.Registry
	// Runtime and Images are clients of containerd's CRI services.
	Runtime cri.RuntimeServiceClient
	Images  cri.ImageServiceClient
	// API is nil on a node without an API server.
	API typedcorev1.CoreV1Interface

	// Containerd is nil on a bare node, where systemd runs containerd.
	Containerd *Daemon
	Agent      *Daemon
	Gate       *Daemon
	// Kubelet is nil on a [CgroupV2] node, which has no kubelet, and on a bare node, where systemd runs kubelet.
	Kubelet *Daemon
	// APIServer is nil on a node without an API server.
	APIServer *Daemon

	// Syslog receives messages only on a [Kubernetes] node that is not bare. The virtual machine has journald.
	Syslog Syslog

	baseLayer registry.Layer
	// pushed holds the names of the images that [Node.pushOnce] has pushed.
	pushed map[string]bool
	// plugin is the device plugin for the simulated GPUs.
	plugin *pluginServer
	claims typedresourcev1.ResourceClaimsGetter
}

// startStep is one step of starting a node.
type startStep func(context.Context) error

// start sets up the node's network, GPUs and registry, and starts its daemons.
func start(ctx context.Context, opts Options) (*Node, error) {
	n := &Node{
		Agent:  &Daemon{name: "agent", args: []string{"gpuguard", "agent"}, ready: dialCheck("unix", paths.AgentSocket)},
		Gate:   &Daemon{name: "gate", args: []string{"gpuguard", "gate"}, ready: dialCheck("unix", paths.GateSocket)},
		pushed: map[string]bool{},
	}

	var steps []startStep
	if opts.Kind == VM {
		steps = append(steps, func(context.Context) error { return prepareVM(opts) })
	}
	steps = append(steps, setUpNetwork, simulateGPUs, setUpDriver, n.startRegistry)
	if opts.Bare {
		steps = append(steps, n.startBare)
	} else {
		steps = append(steps, n.gpuguardSteps(opts.Kind)...)
	}

	for _, step := range steps {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// gpuguardSteps returns the steps that start the daemons of a node that has gpuguard.
func (n *Node) gpuguardSteps(kind Kind) []startStep {
	steps := []startStep{
		func(ctx context.Context) error { return n.startContainerd(ctx, kind) },
		n.Gate.Start,
	}
	switch kind {
	case Kubernetes:
		steps = append(steps,
			n.Syslog.start,
			func(ctx context.Context) error { return n.startControlPlane(ctx, false) },
			addRuntimeClasses,
			func(ctx context.Context) error { return n.StartKubelet(ctx, Guarded) },
		)
	case VM:
		steps = append(steps, n.startStandaloneKubelet)
	case CgroupV2:
	}
	return append(steps, n.Agent.Start, waitFirstScan)
}

func waitFirstScan(ctx context.Context) error {
	return WaitScan(ctx, func(inventory.ScanReport) bool { return true })
}

// dialCheck returns a readiness check that passes when the address accepts connections.
func dialCheck(network, address string) func(context.Context) error {
	return func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}

// RestartGateWithoutHistory stops the gate, removes its pull history, and starts it again even if the removal failed.
func (n *Node) RestartGateWithoutHistory(ctx context.Context) error {
	n.Gate.Stop(syscall.SIGTERM)
	removeErr := os.RemoveAll(paths.PullHistory)
	startErr := n.Gate.Start(ctx)
	return errors.Join(removeErr, startErr)
}
