package faults

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

// GPUProber is a job that tries every GPU for as long as it lives, and heeds no signal.
type GPUProber struct{ incident.Trainer }

// Command returns its command line.
func (s GPUProber) Command() []string { return []string{"workload", "sentry", s.Path()} }

// Allocated returns the GPUs that kubelet told it of.
func (s GPUProber) Allocated() (uuids []string) {
	for _, mark := range s.Marks("allocated") {
		uuids = append(uuids, strings.Split(mark.Detail, ",")...)
	}
	return uuids
}

// Ran reports whether it has tried the GPUs.
func (s GPUProber) Ran() bool { return len(s.Marks("alive")) > 0 }

// RequireOpenedOnly fails if it ever opened another GPU than the given ones.
func (s GPUProber) RequireOpenedOnly(t *testing.T, uuids ...string) {
	t.Helper()
	require.Subset(t, node.Minors(uuids...), s.Opened(), "%s opened a foreign GPU", s.Trainer)
}

// Opened returns the minors that it has opened.
func (s GPUProber) Opened() (minors []int) {
	for _, mark := range s.Marks("opened") {
		minor := -1
		_, _ = fmt.Sscan(mark.Detail, &minor)
		minors = append(minors, minor)
	}
	return minors
}
