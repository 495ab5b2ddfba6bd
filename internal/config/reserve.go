package config

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/units"
)

// Reserve configures the gate, which checks that an image fits on the node before it is pulled.
type Reserve struct {
	Mode Mode `toml:"mode" json:"mode"`
	// Floor and FloorInodes, if set, replace kubelet's eviction thresholds for free bytes and for free inodes.
	Floor       *units.Amount `toml:"floor,omitempty"        json:"floor,omitempty"`
	FloorInodes *units.Amount `toml:"floor_inodes,omitempty" json:"floor_inodes,omitempty"`
	Margin      units.Amount  `toml:"margin"                 json:"margin"`
	// Upstream is the endpoint of the image service that the gate forwards calls to. Empty means containerd.
	Upstream string `toml:"upstream" json:"upstream"`

	RemoveImages bool `toml:"remove_images" json:"remove_images"`
	// KeepImages has [path.Match] patterns for the images that are never removed.
	KeepImages []string       `toml:"keep_images" json:"keep_images"`
	KeepRecent units.Duration `toml:"keep_recent" json:"keep_recent"`

	CountPodRequests   bool `toml:"count_pod_requests"  json:"count_pod_requests"`
	RescheduleAttempts uint `toml:"reschedule_attempts" json:"reschedule_attempts"`

	// StallTimeout is the time without progress after which the gate cancels a pull. 0 means never.
	StallTimeout units.Duration `toml:"stall_timeout" json:"stall_timeout"`
	// ProgressAfter is the time after which a pull gets progress Events. 0 means never.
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

// UpstreamSocket returns the socket path of the image service that the gate forwards calls to.
func (c Config) UpstreamSocket() string {
	if c.Reserve.Upstream == "" {
		return c.Containerd.Address
	}
	return c.Reserve.upstreamPath()
}

// upstreamPath returns Upstream as a path. The setting may have a "unix://" prefix, as endpoints in kubelet's config do.
func (r Reserve) upstreamPath() string { return strings.TrimPrefix(r.Upstream, "unix://") }

func (r Reserve) validate() error {
	for _, pattern := range r.KeepImages {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("reserve.keep_images: %q: %w", pattern, err)
		}
	}
	pathErr := checkAbsoluteIfSet("reserve.upstream", r.upstreamPath())
	gateErr := checkNotGateSocket("reserve.upstream", r.upstreamPath())
	return errors.Join(pathErr, gateErr)
}
