// Package usage reports which GPUs kubelet has allocated to each running pod.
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
	// Scan is the agent's latest NVML scan report. It is empty if there is no report.
	Scan inventory.ScanReport
	Pods []PodAllocation
}

// PodAllocation is a running pod, with the devices that kubelet's files list for the pod.
type PodAllocation struct {
	containerd.Sandbox

	Record  allocation.Record
	Devices allocation.DeviceSet
	// Err is set if Record or Devices could not be determined.
	Err error
}

// Unfenced reports whether the pod has GPUs, and nothing stops it from opening the node's other GPUs.
func (p PodAllocation) Unfenced() bool {
	hasGPUs := len(p.Devices.GPUs) > 0 || p.Record.HasGPUs()
	return hasGPUs && p.Privileged && !p.Guarded
}

// Read takes a snapshot from the same files that a shim reads. If the call to containerd fails,
// Read returns an error and a snapshot that has the devices but no pods.
func Read(ctx context.Context, conn *grpc.ClientConn, cfg config.Config) (Snapshot, error) {
	host, err := readHost(ctx)
	snapshot := Snapshot{Host: host}
	if err != nil {
		return snapshot, fmt.Errorf("list the GPUs: %w", err)
	}
	snapshot.Scan, _ = statefile.Load[inventory.ScanReport](paths.GPUScan)
	snapshot.Host.GPUs = snapshot.Scan.FillUUIDs(snapshot.Host.GPUs)

	sandboxes, err := containerd.ListSandboxes(ctx, conn)
	if err != nil {
		return snapshot, fmt.Errorf("list containerd's pods: %w", err)
	}
	kubelet := allocation.Kubelet{DevicePluginDir: allocation.DevicePluginDir, RootDir: cfg.Kubelet.LoadRootDir()}
	resolve := inject.Resolver(cfg.Fence.CDISpecDirs)
	for _, sandbox := range sandboxes {
		record, recordErr := kubelet.FileRecord(sandbox.UID)
		grant, grantErr := allocation.ResolveGrant(record, snapshot.Host, resolve)
		snapshot.Pods = append(snapshot.Pods, PodAllocation{
			Sandbox: sandbox,
			Record:  record,
			Devices: grant.PodDevices(),
			Err:     errors.Join(recordErr, grantErr),
		})
	}
	return snapshot, nil
}

// hostReads makes concurrent callers share one read of the host's devices. A hung driver blocks
// that read forever, and without sharing each caller would leave another goroutine blocked.
var hostReads singleflight.Group

// readHost reads the host's devices. It stops waiting for the read when ctx is done.
func readHost(ctx context.Context) (inventory.Host, error) {
	results := hostReads.DoChan("", func() (any, error) { return inventory.SystemSources().ReadHost() })
	select {
	case result := <-results:
		host, _ := result.Val.(inventory.Host)
		return host, result.Err
	case <-ctx.Done():
		return inventory.Host{}, errors.New("timed out reading the driver's files in procfs")
	}
}

// Err returns an error for the first pod whose GPUs are not known, or nil if there is no such pod.
func (s Snapshot) Err() error {
	for _, pod := range s.Pods {
		if pod.Err != nil {
			return fmt.Errorf("the GPUs of pod %s are not known: %w", pod, pod.Err)
		}
	}
	return nil
}

// GPU is a whole GPU or a MIG device, with the pods that it is allocated to.
type GPU struct {
	UUID   string               `json:"uuid"`
	Device string               `json:"device"`
	BusID  string               `json:"busID"`
	MIG    bool                 `json:"slice"`
	Pods   []containerd.Sandbox `json:"pods"`
}

// GPUs lists the GPUs and MIG devices that can be allocated, in nvidia-smi's order.
func (s Snapshot) GPUs() []GPU {
	gpus := []GPU{}
	for _, device := range inventory.Usable(s.Host.GPUs) {
		gpu := GPU{
			UUID:   device.UUID,
			Device: device.DevicePath(),
			BusID:  device.BusID,
			MIG:    device.IsMIG(),
			Pods:   []containerd.Sandbox{},
		}
		for _, pod := range s.Pods {
			if slices.Contains(pod.Devices.GPUs, device) {
				gpu.Pods = append(gpu.Pods, pod.Sandbox)
			}
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}
