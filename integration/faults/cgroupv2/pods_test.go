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

var grantedGPU = node.GPUs[0].UUID

// newPod returns a pod that has opted in to checkpoints and uses the host's network.
func newPod(n *node.Node) *node.Sandbox {
	pod := n.NewSandbox()
	pod.Config.Annotations = map[string]string{config.AnnotationPrefix + "checkpoint-signal": "SIGUSR1"}
	pod.Config.Linux.SecurityContext.NamespaceOptions = &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}
	return pod
}

// runContainer creates and starts a privileged container. As soon as the trainer's trace has a line that
// starts with mark, it stops and removes the container.
func runContainer(ctx context.Context, pod *node.Sandbox, trainer incident.Trainer, mark string, command []string) error {
	container := node.CRIContainer{
		Name:       "main",
		Image:      node.Image("base"),
		Privileged: true,
		Command:    command,
		Mounts:     []*cri.Mount{{HostPath: incident.TraceDir, ContainerPath: incident.TraceDir}},
	}
	return pod.Cycle(ctx, container, func(ctx context.Context) error { return trainer.Wait(ctx, mark) })
}

// removePod removes the pod's sandbox, and then calls [removePodCgroup] even if that failed.
func removePod(ctx context.Context, pod *node.Sandbox, programs *devicePrograms) error {
	sandboxErr := pod.TryRemove(ctx)
	cgroupErr := removePodCgroup(pod, programs)
	return errors.Join(sandboxErr, cgroupErr)
}

// removePodCgroup removes the pod's cgroup, as kubelet does after a pod has ended. First it adds the device
// program that is attached to the cgroup to programs. More than one attached program is an error.
func removePodCgroup(pod *node.Sandbox, programs *devicePrograms) error {
	path := cgroup.Mountpoint + pod.Config.GetLinux().GetCgroupParent()
	dir, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer dir.Close()

	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(dir.Fd()), Attach: ebpf.AttachCGroupDevice})
	if err != nil {
		return err
	}
	if len(attached.Programs) > 1 {
		return fmt.Errorf("cgroup %s has %d device programs attached", path, len(attached.Programs))
	}
	for _, program := range attached.Programs {
		*programs = append(*programs, program.ID)
	}
	return removeCgroupTree(path)
}

// removeCgroupTree removes a cgroup and its children, such as the empty cgroup that a killed runc leaves
// behind. Unlike kubelet it kills no process: a cgroup that still has a process is an error.
func removeCgroupTree(path string) error {
	var errs []error
	childProcsFiles, _ := filepath.Glob(path + "/*/cgroup.procs")
	for _, procsFile := range childProcsFiles {
		errs = append(errs, removeCgroupTree(filepath.Dir(procsFile)))
	}

	pids, _ := os.ReadFile(path + "/cgroup.procs")
	if len(pids) > 0 {
		pid, _ := strconv.Atoi(strings.Fields(string(pids))[0])
		return fmt.Errorf("cgroup %s still has the process %q", path, procfs.Process(pid).Args())
	}
	errs = append(errs, os.Remove(path))
	return errors.Join(errs...)
}

// devicePrograms lists the BPF device programs that were found attached to the cgroups of pods.
type devicePrograms []ebpf.ProgramID

// requireUnloaded waits until the kernel has unloaded all the programs. The list must not be empty.
func (p devicePrograms) requireUnloaded(t *testing.T) {
	t.Helper()
	require.NotEmpty(t, p)
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the kernel to unload the programs", func() error {
		for _, id := range p {
			program, err := ebpf.NewProgramFromID(id)
			if errors.Is(err, os.ErrNotExist) {
				continue
			}
			closeErr := program.Close()
			return errors.Join(fmt.Errorf("program %d is still loaded", id), err, closeErr)
		}
		return nil
	}))
}
