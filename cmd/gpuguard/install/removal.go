package install

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// CheckRemoved returns nil if nothing on the node needs gpuguard's binaries any more.
// The plan must have been made with [Options.Remove].
func (p *Plan) CheckRemoved(ctx context.Context) error {
	remaining := p.draft.changedPaths(PartContainerd, PartKubelet, PartLogind)
	for _, daemon := range allDaemons {
		stale, err := p.needsRestart(ctx, daemon)
		if err != nil {
			return err
		}
		if stale {
			remaining = append(remaining, "the running "+string(daemon))
		}
	}

	if len(remaining) > 0 {
		return fmt.Errorf(`gpuguard is still set up in %s; run "gpuguard uninstall --restart" first`,
			strings.Join(remaining, ", "))
	}
	return nil
}

// checkShimUnused refuses an uninstall, or the removal of the handler, while containers run under the
// shim. When containerd restarts, it discards a running container whose shim it cannot find.
func (p *Plan) checkShimUnused(ctx context.Context) error {
	keepsManualHandler := !p.opts.Remove && p.handler != nil
	if p.opts.needsHandler() || keepsManualHandler {
		return nil
	}
	if len(p.layout.ShimIDs) == 0 {
		return nil
	}

	names := resolvePodNames(ctx, p.layout.Containerd.Socket, p.layout.ShimIDs)
	slices.Sort(names)
	return fmt.Errorf("these still run under gpuguard: %s; delete them or drain the node first",
		printable.String(strings.Join(names, ", ")))
}

// resolvePodNames returns a copy of ids in which each sandbox ID is replaced by the name of its pod.
// If containerd is unreachable, the IDs stay.
func resolvePodNames(ctx context.Context, containerdSocket string, ids []string) []string {
	names := slices.Clone(ids)
	conn, err := containerd.Dial(containerdSocket)
	if err != nil {
		return names
	}
	defer conn.Close()

	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pods, _ := containerd.ListSandboxes(ctx, conn)
	for _, pod := range pods {
		if i := slices.Index(names, pod.SandboxID); i >= 0 {
			names[i] = pod.String()
		}
	}
	return names
}
