package journal

import "cmp"

// Cause is the reason why a container stopped, or why a start or a pull failed.
type Cause string

// The causes that gpuguard distinguishes. [Cause.Sentence] describes each cause.
const (
	CauseUnknown        Cause = "unknown"
	CauseDiskPressure   Cause = "disk-pressure"
	CauseMemoryPressure Cause = "memory-pressure"
	CauseStorageLimit   Cause = "storage-limit"
	CauseDisruption     Cause = "disruption"
	CauseDeletion       Cause = "deletion"
	CauseNotice         Cause = "notice"
	CauseProbeFailure   Cause = "probe-failure"
	CauseOOM            Cause = "oom"
	CauseOwnExit        Cause = "own-exit"
	CauseInterrupted    Cause = "interrupted"
	CauseImageTooLarge  Cause = "image-too-large"
	CausePullStalled    Cause = "pull-stalled"
	CauseStartRefused   Cause = "start-refused"
)

var causeSentences = map[Cause]string{
	CauseUnknown:        "the cause is unknown",
	CauseDiskPressure:   "the node ran low on disk",
	CauseMemoryPressure: "the node ran low on memory",
	CauseStorageLimit:   "the pod went over its ephemeral-storage limit",
	CauseDisruption:     "Kubernetes took the pod off the node",
	CauseDeletion:       "the pod was deleted",
	CauseNotice:         "the node had notice that it would go away",
	CauseProbeFailure:   "a liveness or startup probe failed",
	CauseOOM:            "the kernel killed a process for lack of memory",
	CauseOwnExit:        "the job ended by itself",
	CauseInterrupted:    "the job said that it was interrupted",
	CauseImageTooLarge:  "its image did not fit on the node",
	CausePullStalled:    "the pull of its image stalled",
	CauseStartRefused:   "gpuguard did not let it start",
}

// Sentence describes the cause in words. An unknown cause, written by a later release, is returned unchanged.
func (c Cause) Sentence() string {
	if sentence, known := causeSentences[c]; known {
		return sentence
	}
	return string(c)
}

// Detail makes a [Cause] more specific.
type Detail string

// The details of [CauseDiskPressure], [CauseDisruption] and [CauseNotice].
const (
	DetailInodes Detail = "inodes"

	DetailSchedulerPreemption Detail = "scheduler-preemption"
	DetailKubeletPreemption   Detail = "kubelet-preemption"
	DetailDrain               Detail = "drain"
	DetailTaint               Detail = "taint"
	DetailPIDPressure         Detail = "pid-pressure"
	DetailDeadline            Detail = "deadline"

	DetailCloudPreemption  Detail = "cloud-preemption"
	DetailCloudMaintenance Detail = "cloud-maintenance"
	DetailCloudScaleIn     Detail = "cloud-scale-in"
	DetailWarning          Detail = "warning"
	DetailRehearsal        Detail = "rehearsal"
	// DetailNodeShutdown is a detail of [CauseNotice], or of [CauseDisruption] if kubelet
	// stopped the pod because of the shutdown.
	DetailNodeShutdown Detail = "node-shutdown"
)

var detailSentences = map[Detail]string{
	DetailInodes:              "the node ran low on inodes",
	DetailSchedulerPreemption: "the scheduler preempted the pod for one of higher priority",
	DetailKubeletPreemption:   "kubelet preempted the pod for a critical one",
	DetailDrain:               "the pod was evicted through the API, as by a drain",
	DetailTaint:               "the pod did not tolerate a taint",
	DetailPIDPressure:         "the node ran low on process IDs",
	DetailDeadline:            "the pod ran past its activeDeadlineSeconds",
	DetailCloudPreemption:     "the cloud preempted the node",
	DetailCloudMaintenance:    "the cloud took the node down for maintenance",
	DetailCloudScaleIn:        "the cloud scaled the node away",
	DetailWarning:             "the job exited after a warning",
	DetailRehearsal:           "an operator rehearsed the pod's checkpoint",
	DetailNodeShutdown:        "the node shut down",
}

// Explain describes the detail in words, or the cause if the detail is empty or unknown.
func Explain(cause Cause, detail Detail) string {
	return cmp.Or(detailSentences[detail], cause.Sentence())
}

func (d Detail) isCloud() bool {
	return d == DetailCloudPreemption || d == DetailCloudMaintenance || d == DetailCloudScaleIn
}
