package agent

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nvml"
)

// ScanCommand is the hidden command of the agent's own program that runs one scan.
const ScanCommand = "scan-gpus"

const (
	// scanTimeout allows for a host whose GPUs each take seconds to wake.
	scanTimeout  = time.Minute
	devicePeriod = 5 * time.Second
)

func newScanner(ctx context.Context, settings *config.Source) *nvml.Scanner {
	return &nvml.Scanner{
		Sources: inventory.System(),
		Roots:   func() []string { return settings.Current(ctx).Fence.DriverRoots },
		// The file may have been replaced by another version's.
		Command: []string{"/proc/self/exe", ScanCommand},
		Timeout: scanTimeout,
		Path:    paths.GPUScan,
	}
}

func (a *agent) ScanGPUs(ctx context.Context, _ *api.ScanGPUsRequest) (*api.ScanGPUsResponse, error) {
	err := a.scanner.Scan(ctx)
	if errors.Is(err, inventory.ErrNVMLUnavailable) {
		err = status.Error(codes.Unavailable, err.Error())
	}
	return &api.ScanGPUsResponse{}, err
}

// watchDevices tells the shims when the host's devices have changed, so that
// they need not poll. It does not wait for NVML, as the scanner may.
func watchDevices(ctx context.Context) {
	var told *inventory.Host
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		host, err := inventory.System().ReadHost()
		if err == nil && !reflect.DeepEqual(&host, told) {
			if err = notifyShimsOfDevices(ctx); err == nil {
				told = &host
			}
		}
		if err != nil {
			log.G(ctx).WithError(err).Warn("cannot fit the fences to the host's devices")
		}
	}, devicePeriod)
}

func notifyShimsOfDevices(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	_, err := api.CallShims(ctx, paths.ShimSockets, func(shim api.ShimService) (*api.SurveyDevicesResponse, error) {
		return shim.SurveyDevices(ctx, &api.SurveyDevicesRequest{})
	})
	return err
}
