// Package usage tells which running pods kubelet has given which GPUs.
package usage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/statefile"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Snapshot is the node's devices and pods at one moment.
type Snapshot struct {
	Host inventory.Host
	// Scan is the agent's, and empty if it has made none.
	Scan inventory.ScanReport
	Pods []PodAllocation
}

// PodAllocation is a running one with what kubelet's files give it.
type PodAllocation struct {
	containerd.Sandbox

	Record  allocation.Record
	Devices allocation.DeviceSet
	// Err is why those are not known.
	Err error
}

// Unfenced reports whether the pod has GPUs, and nothing keeps it from opening the others.
func (p PodAllocation) Unfenced() bool {
	return p.Privileged && !p.Guarded && (len(p.Devices.GPUs) > 0 || p.Record.HasGPUs())
}

// Read reads the same sources as a shim. If containerd does not answer, the result still has the devices.
func Read(ctx context.Context, conn *grpc.ClientConn, settings config.Config) (use Snapshot, err error) {
	if use.Host, err = readHost(ctx); err != nil {
		return use, fmt.Errorf("list the GPUs: %w", err)
	}
	use.Scan, _ = statefile.Load[inventory.ScanReport](paths.GPUScan)
	use.Host.GPUs = use.Scan.FillUUIDs(use.Host.GPUs)
	pods, err := containerd.ListSandboxes(ctx, conn)
	if err != nil {
		return use, fmt.Errorf("ask containerd for its pods: %w", err)
	}
	files := allocation.Kubelet{DevicePluginDir: allocation.DevicePluginDir, RootDir: settings.Kubelet.LoadRootDir()}
	resolve := inject.Resolver(settings.Fence.CDISpecDirs)
	for _, running := range pods {
		pod := PodAllocation{Sandbox: running}
		var recordErr error
		pod.Record, recordErr = files.FileRecord(running.UID)
		granted, err := allocation.ResolveGrant(pod.Record, use.Host, resolve)
		pod.Devices, pod.Err = granted.PodDevices(), errors.Join(recordErr, err)
		use.Pods = append(use.Pods, pod)
	}
	return use, nil
}

// hostReads keeps to one the reads that a hung driver blocks for good.
var hostReads singleflight.Group

func readHost(ctx context.Context) (inventory.Host, error) {
	select {
	case result := <-hostReads.DoChan("", func() (any, error) { return inventory.System().ReadHost() }):
		host, _ := result.Val.(inventory.Host)
		return host, result.Err
	case <-ctx.Done():
		return inventory.Host{}, errors.New("the driver's files in procfs do not answer")
	}
}

// Err says which pod's GPUs are not known, if any's are not.
func (u Snapshot) Err() error {
	for _, pod := range u.Pods {
		if pod.Err != nil {
			return fmt.Errorf("the GPUs of pod %s are not known: %w", pod, pod.Err)
		}
	}
	return nil
}

// GPU is a whole one or a slice, with the pods that have it.
type GPU struct {
	UUID   string               `json:"uuid"`
	Device string               `json:"device"`
	BusID  string               `json:"busID"`
	MIG    bool                 `json:"slice"`
	Pods   []containerd.Sandbox `json:"pods"`
}

// GPUs lists those that can be given out, in nvidia-smi's order.
func (u Snapshot) GPUs() []GPU {
	gpus := []GPU{}
	for _, device := range inventory.Usable(u.Host.GPUs) {
		gpu := GPU{UUID: device.UUID, Device: device.DevicePath(), BusID: device.BusID, MIG: device.IsMIG(), Pods: []containerd.Sandbox{}}
		for _, pod := range u.Pods {
			if slices.Contains(pod.Devices.GPUs, device) {
				gpu.Pods = append(gpu.Pods, pod.Sandbox)
			}
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}
