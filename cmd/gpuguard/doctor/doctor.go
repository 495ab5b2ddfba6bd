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
	askTimeout   = 15 * time.Second

	reinstall = `run "gpuguard install --restart"`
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

func found(status Status, format string, args ...any) Finding {
	return Finding{Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) mend(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

// patient is what several checks need to know of the node.
type patient struct {
	settings    config.Config
	settingsErr error
	handlers    containerd.Handlers
	handlersErr error
	use         usage.Snapshot
	useErr      error
	kubelet     kubelet.Kubelet
}

// Run runs every check. It changes nothing but cgroups of its own.
func Run(ctx context.Context, source *config.Source) ([]Finding, error) {
	p := &patient{}
	p.settings, p.settingsErr = source.Peek()
	conn, err := containerd.Dial(p.settings.Containerd.Address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	p.learn(ctx, conn)

	fence, reserve, checkpoint := p.settings.Fence.Mode != config.Off, p.settings.Reserve.Mode != config.Off, p.settings.Checkpoint.Mode != config.Off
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
		{"shutdown", checkpoint && p.settings.Notices.Shutdown, p.checkShutdown},
	} {
		finding := found(Skip, "off in the settings")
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

func (p *patient) learn(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	p.handlers, p.handlersErr = containerd.ListHandlers(ctx, conn)
	p.use, p.useErr = usage.Read(ctx, conn, p.settings)
	// Files that cannot be read show in the floor's check.
	p.kubelet, _ = kubelet.Find(ctx)
}

func (p *patient) checkSettings(context.Context) Finding {
	if p.settingsErr != nil {
		return found(Fail, "%v", p.settingsErr).mend("correct the file; the last good settings are in force meanwhile")
	}
	return found(OK, "fence: %s, reserve: %s, checkpoint: %s", p.settings.Fence.Mode, p.settings.Reserve.Mode, p.settings.Checkpoint.Mode)
}

// some names the first few.
func some(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
