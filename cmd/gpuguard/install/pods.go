package install

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/printable"
)

// callTimeout bounds one question to a daemon.
const callTimeout = 10 * time.Second

// refuseWhilePodsRun keeps the handler while it is in use. containerd discards a
// running container whose shim it cannot find when it restarts.
func (p *Plan) refuseWhilePodsRun(ctx context.Context) error {
	if p.opts.needsHandler() || !p.opts.Remove && p.handler != nil {
		return nil
	}
	names := slices.Clone(p.layout.ShimIDs)
	if len(names) == 0 {
		return nil
	}
	if conn, err := containerd.Dial(p.layout.Containerd.Socket); err == nil {
		defer conn.Close()
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		// Without containerd, the IDs have to do.
		pods, _ := containerd.ListSandboxes(ctx, conn)
		for _, pod := range pods {
			if at := slices.Index(names, pod.SandboxID); at >= 0 {
				names[at] = pod.String()
			}
		}
	}
	slices.Sort(names)
	return fmt.Errorf("these still run under gpuguard: %s; delete them or drain the node first", printable.String(strings.Join(names, ", ")))
}
