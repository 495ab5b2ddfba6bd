package node

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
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
	// nodeIP is on a link that exists only in the node's network namespace.
	nodeIP = "10.200.0.1"
)

// Runtime is a containerd handler, and the RuntimeClass of the same name.
type Runtime string

const (
	// Stock is containerd's own runc shim.
	Stock Runtime = "runc"
	// Guarded is gpuguard, registered as the README says.
	Guarded Runtime = "gpuguard"
	// GuardedByType is gpuguard under its own runtime type.
	GuardedByType Runtime = "gpuguard-by-type"
	// StockNVIDIA is [Stock] over nvidia-container-runtime.
	StockNVIDIA Runtime = "nvidia"
	// GuardedNVIDIA is [Guarded] over it.
	GuardedNVIDIA Runtime = "gpuguard-nvidia"
)

// Node is a running test node.
type Node struct {
	Registry *registry.Registry
	// Runtime and Images are containerd's CRI services.
	Runtime cri.RuntimeServiceClient
	Images  cri.ImageServiceClient

	Containerd, Agent, Gate *Daemon

	// API is nil on a node without an API server, and Kubelet on one without that.
	API                typedcorev1.CoreV1Interface
	Kubelet, APIServer *Daemon
	// Syslog is empty in the virtual machine, which has journald.
	Syslog Syslog

	baseLayer registry.Layer
	pushed    map[string]bool
	plugin    *pluginServer
	claims    typedresourcev1.ResourceClaimsGetter
}

func start(ctx context.Context, opts Options) (*Node, error) {
	n := &Node{
		Agent:  &Daemon{name: "agent", args: []string{"gpuguard", "agent"}, ready: dialCheck("unix", paths.AgentSocket)},
		Gate:   &Daemon{name: "gate", args: []string{"gpuguard", "gate"}, ready: dialCheck("unix", paths.GateSocket)},
		pushed: map[string]bool{},
	}
	steps := []func(context.Context) error{setUpNetwork, simulateGPUs, setUpDriver, n.startRegistry}
	if opts.Kind == VM {
		steps = slices.Insert(steps, 0, func(context.Context) error { return prepareVM(opts) })
	}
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

func (n *Node) gpuguardSteps(kind Kind) []func(context.Context) error {
	steps := []func(context.Context) error{func(ctx context.Context) error { return n.startContainerd(ctx, kind) }, n.Gate.Start}
	switch kind {
	case Kubernetes:
		steps = append(steps, n.Syslog.start,
			func(ctx context.Context) error { return n.startControlPlane(ctx, false) }, addRuntimeClasses,
			func(ctx context.Context) error { return n.StartKubelet(ctx, Guarded) })
	case VM:
		steps = append(steps, n.startStandaloneKubelet)
	case CgroupV2:
	}
	return append(steps, n.Agent.Start, func(ctx context.Context) error {
		return WaitScan(ctx, func(inventory.ScanReport) bool { return true })
	})
}

func dialCheck(network, address string) func(context.Context) error {
	return func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}

// RestartGateWithoutHistory starts a gate that remembers nothing.
func (n *Node) RestartGateWithoutHistory(ctx context.Context) error {
	n.Gate.Stop(syscall.SIGTERM)
	return errors.Join(os.RemoveAll(paths.PullHistory), n.Gate.Start(ctx))
}
