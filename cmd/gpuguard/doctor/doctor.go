// Package doctor checks a node's setup, and says how to fix each problem that it finds.
package doctor

import (
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubelet"
	"github.com/gpuguard/gpuguard/nvidia/usage"
)

const (
	// checkTimeout limits each check. It is long enough for kubelet to reconnect to a gate that has just started.
	checkTimeout = 40 * time.Second
	// readTimeout limits the reading of the node's state, before the checks run.
	readTimeout = 15 * time.Second

	reinstallAdvice = `run "gpuguard install --restart"`
	// disabledDetail is the detail of a check that is skipped because its feature is off.
	disabledDetail = "disabled in the config"
)

// Status is the outcome of a check.
type Status string

// The statuses of a check. Only Fail makes the doctor command exit with an error.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "fail"
	Skip Status = "skip"
)

// Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	// Fix tells the operator what to do about a warning or a failure.
	Fix string `json:"mend,omitempty"`
}

func newFinding(status Status, format string, args ...any) Finding {
	return Finding{Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) withFix(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

// nodeState is the information about the node that several checks need. It is read once,
// before the checks run. Each error field is the error from reading the field above it.
type nodeState struct {
	config      config.Config
	configErr   error
	handlers    containerd.Handlers
	handlersErr error
	usage       usage.Snapshot
	usageErr    error
	kubelet     kubelet.Kubelet
}

type check struct {
	name    string
	enabled bool
	run     func(context.Context) Finding
}

// Run runs every check. It changes nothing on the node, except that it creates and
// removes temporary cgroups and device nodes.
func Run(ctx context.Context, source *config.Source) ([]Finding, error) {
	node := &nodeState{}
	node.config, node.configErr = source.Peek()
	conn, err := containerd.Dial(node.config.Containerd.Address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	node.read(ctx, conn)

	var findings []Finding
	for _, c := range node.checks() {
		finding := newFinding(Skip, disabledDetail)
		if c.enabled {
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			finding = c.run(ctx)
			cancel()
		}
		finding.Check = c.name
		findings = append(findings, finding)
	}
	return findings, ctx.Err()
}

// checks returns every check, in the order of the output.
func (n *nodeState) checks() []check {
	fenceEnabled := n.config.Fence.Mode != config.Off
	reserveEnabled := n.config.Reserve.Mode != config.Off
	checkpointEnabled := n.config.Checkpoint.Mode != config.Off
	needsShim := fenceEnabled || checkpointEnabled
	return []check{
		{"settings", true, n.checkConfig},
		{"containerd", true, n.checkContainerd},
		{"handler", needsShim, n.checkHandler},
		{"annotations", needsShim, n.checkAnnotations},
		{"cgroups", needsShim, n.checkCgroups},
		{"agent", true, n.checkAgent},
		{"driver", fenceEnabled, n.checkDriver},
		{"allocations", fenceEnabled, n.checkAllocations},
		{"fence", fenceEnabled, n.checkFence},
		{"privileged-pods", fenceEnabled, n.checkPrivilegedPods},
		{"gate", true, n.checkGate},
		{"floor", reserveEnabled, n.checkEvictionThreshold},
		{"shutdown", checkpointEnabled && n.config.Notices.Shutdown, n.checkShutdown},
	}
}

// read fills in containerd's runtime handlers, the GPU usage and kubelet's config.
func (n *nodeState) read(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	n.handlers, n.handlersErr = containerd.ListHandlers(ctx, conn)
	n.usage, n.usageErr = usage.Read(ctx, conn, n.config)
	// If kubelet's files cannot be read, the "floor" check reports that the thresholds are not known.
	n.kubelet, _ = kubelet.Find(ctx)
}

func (n *nodeState) checkConfig(context.Context) Finding {
	if n.configErr != nil {
		return newFinding(Fail, "%v", n.configErr).
			withFix("correct the file; until then, the last good config stays in effect")
	}
	return newFinding(OK, "fence: %s, reserve: %s, checkpoint: %s",
		n.config.Fence.Mode, n.config.Reserve.Mode, n.config.Checkpoint.Mode)
}

// joinFirstFew joins the first few names with commas, and says how many names it left out.
func joinFirstFew(names []string) string {
	const maxNames = 5
	if len(names) > maxNames {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNames], ", "), len(names)-maxNames)
	}
	return strings.Join(names, ", ")
}
