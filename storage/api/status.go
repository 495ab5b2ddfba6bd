package api

import (
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// StatusMethod returns the gate's [Status].
const StatusMethod Method[struct{}, Status] = "Status"

// BudgetMethod returns the gate's [Status] without the disk usage of pods, which can take seconds to measure.
const BudgetMethod Method[struct{}, Status] = "Budget"

// AssumedThresholds is the value of [Status.Thresholds] if the gate could not read kubelet's eviction thresholds.
const AssumedThresholds = "upstream's defaults"

// Status describes the node's disk space, and the pulls and pods that use it.
type Status struct {
	Mode string `json:"mode"`
	// Thresholds says where the gate read kubelet's eviction thresholds from.
	Thresholds  string       `json:"thresholds"`
	Filesystems []Filesystem `json:"filesystems"`
	Pulls       []Pull       `json:"pulls"`
	// Pods is sorted by the bytes written, largest first.
	Pods []PodUsage `json:"pods"`
	// Filling is the pod that is filling the disk, or nil if there is no such pod.
	Filling *PodUsage `json:"filling,omitempty"`
}

// PodUsage is the disk space that a pod uses.
type PodUsage struct {
	Pod     workload.Pod `json:"pod"`
	Written int64        `json:"written"`
	// Request is the pod's ephemeral-storage request.
	Request int64 `json:"request"`
	// Partial is set if the measurement timed out. Written is then a lower bound.
	Partial bool `json:"partial"`
}

// Filesystem describes a filesystem that pulls write to.
type Filesystem struct {
	Path  string `json:"path"`
	Bytes Space  `json:"bytes"`
	// Inodes is all zeros if the filesystem allocates inodes on demand.
	Inodes Space `json:"inodes"`
}

// Space has the figures for either the bytes or the inodes of a filesystem.
type Space struct {
	Capacity int64 `json:"capacity"`
	Free     int64 `json:"free"`
	// Reserved is the space that the pulls in progress have reserved but not yet written.
	Reserved int64 `json:"reserved"`
	// Threshold is the eviction threshold, and ThresholdSource names the setting that it comes from.
	Threshold       int64  `json:"floor"`
	ThresholdSource string `json:"floorSource"`
	// Margin is the free space that the gate keeps above the eviction threshold.
	Margin int64 `json:"margin"`
}

// AvailableForPulls returns the space that is available for a new pull.
func (s Space) AvailableForPulls() int64 {
	return max(s.Free-s.Reserved-s.Threshold-s.Margin, 0)
}

// Pull describes a pull in progress.
type Pull struct {
	Image string        `json:"image"`
	Pod   *workload.Pod `json:"pod,omitempty"`
	// Verifier is set if containerd's image verifier reported the pull. Otherwise the pull came from kubelet.
	Verifier bool      `json:"verifier"`
	Started  time.Time `json:"started"`
	// Download and Unpack are the expected totals in bytes, or 0 if there is no estimate.
	// Downloaded and Unpacked are the bytes that are written so far.
	Download   int64 `json:"download"`
	Downloaded int64 `json:"downloaded"`
	Unpack     int64 `json:"unpack"`
	Unpacked   int64 `json:"unpacked"`
	// SecondsLeft is the estimated remaining time, or nil if it is not known.
	SecondsLeft *float64 `json:"secondsLeft,omitempty"`
	// IdleSeconds is the time for which the pull has written nothing.
	IdleSeconds float64 `json:"idleSeconds"`
}

// minReportedIdleSeconds is the shortest idle time that [Pull.DescribeProgress] mentions.
const minReportedIdleSeconds = 10

// DescribeProgress describes the pull's progress for users. The text is public, so its wording must not change.
func (p Pull) DescribeProgress() string {
	if p.Download == 0 && p.Unpack == 0 {
		return "it adds nothing, or its size is not known"
	}
	text := fmt.Sprintf("downloaded %s of %s, unpacked %s of about %s",
		units.Bytes(p.Downloaded), units.Bytes(p.Download), units.Bytes(p.Unpacked), units.Bytes(p.Unpack))
	switch {
	case p.IdleSeconds >= minReportedIdleSeconds:
		return fmt.Sprintf("%s, nothing for %s", text, wholeSeconds(p.IdleSeconds))
	case p.SecondsLeft != nil:
		return fmt.Sprintf("%s, about %s left", text, wholeSeconds(*p.SecondsLeft))
	}
	return text
}

// wholeSeconds rounds down to whole seconds, but returns at least one second.
func wholeSeconds(seconds float64) time.Duration {
	return time.Duration(max(seconds, 1)) * time.Second
}
