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

// ScanCommand is the hidden gpuguard subcommand that scans the GPUs once with NVML.
const ScanCommand = "scan-gpus"

const (
	// scanTimeout is long enough for a host on which each GPU takes seconds to wake.
	scanTimeout        = time.Minute
	devicePollInterval = 5 * time.Second
)

func newScanner(ctx context.Context, configSource *config.Source) *nvml.Scanner {
	return &nvml.Scanner{
		Sources: inventory.SystemSources(),
		Roots:   func() []string { return configSource.Current(ctx).Fence.DriverRoots },
		// /proc/self/exe is this version of gpuguard, even if an upgrade has replaced the installed binary.
		Command: []string{"/proc/self/exe", ScanCommand},
		Timeout: scanTimeout,
		Path:    paths.GPUScan,
	}
}

// ScanGPUs starts a GPU scan, or joins the scan in progress, and waits for it to finish.
func (a *agent) ScanGPUs(ctx context.Context, _ *api.ScanGPUsRequest) (*api.ScanGPUsResponse, error) {
	err := a.scanner.Scan(ctx)
	if errors.Is(err, inventory.ErrNVMLUnavailable) {
		err = status.Error(codes.Unavailable, err.Error())
	}
	return &api.ScanGPUsResponse{}, err
}

// watchDevices notifies the shims when the host's devices change, so that the shims do not
// need to poll. It is separate from the scanner, because the scanner can be blocked in NVML.
func watchDevices(ctx context.Context) {
	var lastNotified *inventory.Host
	notifyIfChanged := func(ctx context.Context) error {
		host, err := inventory.SystemSources().ReadHost()
		if err != nil {
			return err
		}
		if reflect.DeepEqual(&host, lastNotified) {
			return nil
		}
		if err := notifyShimsOfDevices(ctx); err != nil {
			return err
		}
		lastNotified = &host
		return nil
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := notifyIfChanged(ctx); err != nil {
			log.G(ctx).WithError(err).Warn("cannot update the fences for the host's current devices")
		}
	}, devicePollInterval)
}

func notifyShimsOfDevices(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	_, err := api.CallShims(ctx, paths.ShimSockets, func(shim api.ShimService) (*api.SurveyDevicesResponse, error) {
		return shim.SurveyDevices(ctx, &api.SurveyDevicesRequest{})
	})
	return err
}
