// Package doctor checks a node's set-up, and says how to mend each fault.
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
	// checkTimeout allows a gate that has just started the time to see kubelet.
	checkTimeout = 40 * time.Second
	readTimeout  = 15 * time.Second

	reinstallAdvice = `run "gpuguard install --restart"`
)

// Status is a check's verdict.
type Status string

// Only Fail makes the command fail.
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
	Fix    string `json:"mend,omitempty"`
}

func newFinding(status Status, format string, args ...any) Finding {
	return Finding{Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) withFix(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

// nodeState is what several checks need to know of the node.
type nodeState struct {
	config      config.Config
	configErr   error
	handlers    containerd.Handlers
	handlersErr error
	usage       usage.Snapshot
	usageErr    error
	kubelet     kubelet.Kubelet
}

// Run runs every check. It changes nothing but cgroups of its own.
func Run(ctx context.Context, source *config.Source) ([]Finding, error) {
	p := &nodeState{}
	p.config, p.configErr = source.Peek()
	conn, err := containerd.Dial(p.config.Containerd.Address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	p.read(ctx, conn)

	fence, reserve, checkpoint := p.config.Fence.Mode != config.Off, p.config.Reserve.Mode != config.Off, p.config.Checkpoint.Mode != config.Off
	var findings []Finding
	for _, check := range []struct {
		name   string
		wanted bool
		run    func(context.Context) Finding
	}{
		{"settings", true, p.checkSettings},
		{"containerd", true, p.checkContainerd},
		{"handler", fence || checkpoint, p.checkHandler},
		{"annotations", fence || checkpoint, p.checkAnnotations},
		{"cgroups", fence || checkpoint, p.checkCgroups},
		{"agent", true, p.checkAgent},
		{"driver", fence, p.checkDriver},
		{"allocations", fence, p.checkAllocations},
		{"fence", fence, p.checkFence},
		{"privileged-pods", fence, p.checkPrivilegedPods},
		{"gate", true, p.checkGate},
		{"floor", reserve, p.checkFloor},
		{"shutdown", checkpoint && p.config.Notices.Shutdown, p.checkShutdown},
	} {
		finding := newFinding(Skip, "off in the settings")
		if check.wanted {
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			finding = check.run(ctx)
			cancel()
		}
		finding.Check = check.name
		findings = append(findings, finding)
	}
	return findings, ctx.Err()
}

func (p *nodeState) read(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	p.handlers, p.handlersErr = containerd.ListHandlers(ctx, conn)
	p.usage, p.usageErr = usage.Read(ctx, conn, p.config)
	// Files that cannot be read show in the floor's check.
	p.kubelet, _ = kubelet.Find(ctx)
}

func (p *nodeState) checkSettings(context.Context) Finding {
	if p.configErr != nil {
		return newFinding(Fail, "%v", p.configErr).withFix("correct the file; the last good settings are in force meanwhile")
	}
	return newFinding(OK, "fence: %s, reserve: %s, checkpoint: %s", p.config.Fence.Mode, p.config.Reserve.Mode, p.config.Checkpoint.Mode)
}

// joinFirstFew names the first few.
func joinFirstFew(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
