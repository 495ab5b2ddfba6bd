package config

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/internal/units"
)

// Reserve configures the gate.
type Reserve struct {
	Mode Mode `toml:"mode" json:"mode"`
	// Floor replaces kubelet's thresholds for free bytes when it is set, and FloorInodes those for inodes.
	Floor       *units.Amount `toml:"floor,omitempty"        json:"floor,omitempty"`
	FloorInodes *units.Amount `toml:"floor_inodes,omitempty" json:"floor_inodes,omitempty"`
	Margin      units.Amount  `toml:"margin"                 json:"margin"`
	// Upstream is the image service behind the gate, where that is not containerd's.
	Upstream string `toml:"upstream" json:"upstream"`

	RemoveImages bool `toml:"remove_images" json:"remove_images"`
	// KeepImages are patterns for [path.Match].
	KeepImages []string       `toml:"keep_images" json:"keep_images"`
	KeepRecent units.Duration `toml:"keep_recent" json:"keep_recent"`

	CountPodRequests   bool `toml:"count_pod_requests"  json:"count_pod_requests"`
	RescheduleAttempts uint `toml:"reschedule_attempts" json:"reschedule_attempts"`

	// Zero switches either of these off.
	StallTimeout  units.Duration `toml:"stall_timeout"  json:"stall_timeout"`
	ProgressAfter units.Duration `toml:"progress_after" json:"progress_after"`
}

func defaultReserve() Reserve {
	return Reserve{
		Mode:          Enforce,
		Margin:        units.Amount{Percent: 1},
		RemoveImages:  true,
		KeepImages:    []string{},
		KeepRecent:    units.Duration{Duration: 5 * time.Minute},
		StallTimeout:  units.Duration{Duration: time.Minute},
		ProgressAfter: units.Duration{Duration: 30 * time.Second},
	}
}

// UpstreamSocket returns the path of the image service that the gate passes calls to.
func (c Config) UpstreamSocket() string {
	if c.Reserve.Upstream == "" {
		return c.Containerd.Address
	}
	return c.Reserve.upstreamPath()
}

// upstreamPath takes the endpoint as kubelet's own settings have it, too.
func (r Reserve) upstreamPath() string { return strings.TrimPrefix(r.Upstream, "unix://") }

func (r Reserve) validate() error {
	for _, pattern := range r.KeepImages {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("reserve.keep_images: %q: %w", pattern, err)
		}
	}
	return errors.Join(checkAbsoluteIfSet("reserve.upstream", r.upstreamPath()), checkNotGateSocket("reserve.upstream", r.upstreamPath()))
}

func checkNotGateSocket(key, endpoint string) error {
	if socket.IsGate(endpoint) {
		return fmt.Errorf("%s: %q is the gate's own socket", key, endpoint)
	}
	return nil
}
