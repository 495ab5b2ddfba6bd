//go:build slow

package cgroupv2

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/procfs"
)

var granted = node.GPUs[0].UUID

// newPod returns one that has opted in to checkpoints, on the node's network.
func newPod(n *node.Node) *node.Sandbox {
	pod := n.NewSandbox()
	pod.Config.Annotations = map[string]string{config.AnnotationPrefix + "checkpoint-signal": "SIGUSR1"}
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	return pod
}

// runJob takes a privileged container from its creation to its removal. It is stopped once its trace has a word.
func runJob(ctx context.Context, pod *node.Sandbox, job incident.Trainer, word string, command []string) error {
	return pod.Cycle(ctx, node.CRIContainer{
		Name: "main", Image: node.Image("base"), Privileged: true, Command: command,
		Mounts: []*cri.Mount{{HostPath: incident.TraceDir, ContainerPath: incident.TraceDir}},
	}, func(ctx context.Context) error { return job.Wait(ctx, word) })
}

// programs are the device programs that have been seen on pods' cgroups.
type programs []ebpf.ProgramID

// removeCgroup does what kubelet would after a pod.
func (p *programs) removeCgroup(pod *node.Sandbox) error {
	path := cgroup.Mountpoint + pod.Config.GetLinux().GetCgroupParent()
	dir, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return err
	}
	if len(attached.Programs) > 1 {
		return fmt.Errorf("%s has %d programs", path, len(attached.Programs))
	}
	for _, program := range attached.Programs {
		*p = append(*p, program.ID)
	}
	return removeTree(path)
}

// removeTree takes the empty cgroup that a killed runc leaves, but unlike kubelet kills no process.
func removeTree(path string) error {
	children, _ := filepath.Glob(path + "/*/cgroup.procs")
	var err error
	for _, child := range children {
		err = errors.Join(err, removeTree(filepath.Dir(child)))
	}
	if pids, _ := os.ReadFile(path + "/cgroup.procs"); len(pids) > 0 {
		pid, _ := strconv.Atoi(strings.Fields(string(pids))[0])
		return fmt.Errorf("%s still has %q", path, procfs.Process(pid).Args())
	}
	return errors.Join(err, os.Remove(path))
}

func (p programs) requireUnloaded(t *testing.T) {
	t.Helper()
	require.NotEmpty(t, p)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the kernel to unload the programs", func() error {
		for _, id := range p {
			if program, err := ebpf.NewProgramFromID(id); !errors.Is(err, os.ErrNotExist) {
				return errors.Join(fmt.Errorf("program %d is loaded", id), err, program.Close())
			}
		}
		return nil
	}))
}
