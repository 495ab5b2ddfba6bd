package api

import (
	"fmt"
	"time"

	"github.com/gpuguard/gpuguard/internal/units"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// StatusMethod asks a running gate for its [Status].
const StatusMethod Method[struct{}, Status] = "Status"

// BudgetMethod asks for one without the pods.
const BudgetMethod Method[struct{}, Status] = "Budget"

// AssumedThresholds is the [Status.Thresholds] of a gate that has learnt none.
const AssumedThresholds = "upstream's defaults"

// Status is the disk budget, and who is using it.
type Status struct {
	Mode string `json:"mode"`
	// Thresholds says where kubelet's were learnt.
	Thresholds  string       `json:"thresholds"`
	Filesystems []Filesystem `json:"filesystems"`
	Pulls       []Pull       `json:"pulls"`
	// Pods has the largest writers first.
	Pods []PodUsage `json:"pods"`
	// Filling is the pod that fills the disk, if one does.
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

// Filesystem is one that pulls write to.
type Filesystem struct {
	Path  string `json:"path"`
	Bytes Space  `json:"bytes"`
	// Inodes is all zeros on a filesystem that allocates them on demand.
	Inodes Space `json:"inodes"`
}

// Space is a budget of bytes or of inodes.
type Space struct {
	Capacity int64 `json:"capacity"`
	Free     int64 `json:"free"`
	// Reserved is what the pulls in flight have yet to write.
	Reserved        int64  `json:"reserved"`
	Threshold       int64  `json:"floor"`
	ThresholdSource string `json:"floorSource"`
	Margin          int64  `json:"margin"`
}

// AvailableForPulls returns what one more pull can have.
func (r Space) AvailableForPulls() int64 { return max(r.Free-r.Reserved-r.Threshold-r.Margin, 0) }

// Pull is one in flight.
type Pull struct {
	Image string        `json:"image"`
	Pod   *workload.Pod `json:"pod,omitempty"`
	// Verifier is set if it came through containerd's verifier, and not from kubelet.
	Verifier bool      `json:"verifier"`
	Started  time.Time `json:"started"`
	// Download and Unpack are totals, or 0 where there is no estimate. The other two have landed.
	Download   int64 `json:"download"`
	Downloaded int64 `json:"downloaded"`
	Unpack     int64 `json:"unpack"`
	Unpacked   int64 `json:"unpacked"`
	// SecondsLeft is absent while it cannot be told.
	SecondsLeft *float64 `json:"secondsLeft,omitempty"`
	// IdleSeconds is how long nothing has landed.
	IdleSeconds float64 `json:"idleSeconds"`
}

// noticeableIdle is a pause that is worth a word.
const noticeableIdle = 10

// DescribeProgress puts the progress in words.
func (p Pull) DescribeProgress() string {
	if p.Download == 0 && p.Unpack == 0 {
		return "it adds nothing, or its size is not known"
	}
	text := fmt.Sprintf("downloaded %s of %s, unpacked %s of about %s", units.Bytes(p.Downloaded), units.Bytes(p.Download), units.Bytes(p.Unpacked), units.Bytes(p.Unpack))
	switch {
	case p.IdleSeconds >= noticeableIdle:
		return fmt.Sprintf("%s, nothing for %s", text, wholeSeconds(p.IdleSeconds))
	case p.SecondsLeft != nil:
		return fmt.Sprintf("%s, about %s left", text, wholeSeconds(*p.SecondsLeft))
	}
	return text
}

func wholeSeconds(seconds float64) time.Duration { return time.Duration(max(seconds, 1)) * time.Second }
