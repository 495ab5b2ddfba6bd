package faults

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

// GPUProber is a workload that keeps trying to open every GPU until it is killed. It records the checkpoint
// signal and the stop signal in its trace, but does not exit on them.
type GPUProber struct{ incident.Trainer }

// Command returns the prober's command line.
func (p GPUProber) Command() []string {
	return []string{"workload", "sentry", p.Path()}
}

// Allocated returns the UUIDs of the GPUs that kubelet allocated to the prober's container.
func (p GPUProber) Allocated() (uuids []string) {
	for _, mark := range p.TraceLines("allocated") {
		uuids = append(uuids, strings.Split(mark.Detail, ",")...)
	}
	return uuids
}

// Ran reports whether the prober has tried to open every GPU at least once.
func (p GPUProber) Ran() bool {
	return len(p.TraceLines("alive")) > 0
}

// RequireOpenedOnly fails the test if the prober has ever opened a GPU other than those with the given UUIDs.
func (p GPUProber) RequireOpenedOnly(t *testing.T, uuids ...string) {
	t.Helper()
	require.Subset(t, node.Minors(uuids...), p.Opened(), "%s opened a GPU that was not allocated to it", p.Trainer)
}

// Opened returns the minor numbers of the GPUs that the prober has opened.
func (p GPUProber) Opened() (minors []int) {
	for _, mark := range p.TraceLines("opened") {
		minor := -1
		_, _ = fmt.Sscan(mark.Detail, &minor)
		minors = append(minors, minor)
	}
	return minors
}
