package agent

import (
	"context"
	"time"

	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/scan/scanner"
)

// ScanCommand is the hidden command of the agent's own program that runs one scan.
const ScanCommand = "scan-gpus"

// scanTimeout allows for a host whose GPUs each take seconds to wake.
const scanTimeout = time.Minute

func newScanner(ctx context.Context, settings *config.Source) *scanner.Scanner {
	return &scanner.Scanner{
		Sources: inventory.System(),
		Roots:   func() []string { return settings.Current(ctx).Fence.DriverRoots },
		// The file may have been replaced by another version's.
		Command: []string{"/proc/self/exe", ScanCommand},
		Timeout: scanTimeout,
		Path:    paths.GPUScan,
	}
}

func (a *agent) ScanGPUs(ctx context.Context, _ *api.ScanGPUsRequest) (*api.ScanGPUsResponse, error) {
	return &api.ScanGPUsResponse{}, a.scanner.Scan(ctx)
}
