package cgroupv2

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/node"
)

// sandbox is a pod made as kubelet would make it. Kubelet itself cannot run on
// a v2 hierarchy whose controllers are bound to v1.
type sandbox struct {
	n      *node.Node
	id     string
	config *cri.PodSandboxConfig
}

func newSandbox(n *node.Node) *sandbox {
	uid := strings.ToLower(rand.Text())
	return &sandbox{n: n, config: &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: "default", Name: "ci", Uid: uid},
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    "/kubepods/besteffort/pod" + uid,
			SecurityContext: &cri.LinuxSandboxSecurityContext{Privileged: true},
		},
	}}
}

func (s *sandbox) uid() string { return s.config.GetMetadata().GetUid() }

// allocate records GPUs for a container in kubelet's device checkpoint.
func (s *sandbox) allocate(t *testing.T, container string, uuids ...string) {
	t.Helper()
	file, err := json.Marshal(map[string]any{"Data": map[string]any{"PodDeviceEntries": []any{map[string]any{
		"PodUID": s.uid(), "ContainerName": container, "ResourceName": node.GPUResource, "DeviceIDs": map[string][]string{"-1": uuids},
	}}}})
	require.NoError(t, err)
	require.NoError(t, node.WriteFile(node.DeviceCheckpoint, string(file)))
}

func (s *sandbox) run(t *testing.T, runtime node.Runtime) {
	t.Helper()
	reply, err := s.n.Runtime.RunPodSandbox(t.Context(), &cri.RunPodSandboxRequest{Config: s.config, RuntimeHandler: string(runtime)})
	require.NoError(t, err)
	s.id = reply.GetPodSandboxId()
	t.Cleanup(func() { s.remove(t) })
}

func (s *sandbox) remove(t *testing.T) {
	t.Helper()
	_, err := s.n.Runtime.RemovePodSandbox(context.WithoutCancel(t.Context()), &cri.RemovePodSandboxRequest{PodSandboxId: s.id})
	require.NoError(t, err)
}

type container struct {
	name, image string
	command     []string
	privileged  bool
	mounts      []*cri.Mount
}

func (s *sandbox) start(t *testing.T, c container) node.Exec {
	t.Helper()
	image := &cri.ImageSpec{Image: c.image}
	_, err := s.n.Images.PullImage(t.Context(), &cri.PullImageRequest{Image: image})
	require.NoError(t, err)
	// The pod's containers share /run, and with it Docker's socket.
	shared := "/run/emptydirs/" + s.uid()
	require.NoError(t, os.MkdirAll(shared, 0o755))
	created, err := s.n.Runtime.CreateContainer(t.Context(), &cri.CreateContainerRequest{PodSandboxId: s.id, SandboxConfig: s.config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: c.name},
		Image:    image,
		Command:  c.command,
		Mounts:   append(c.mounts, &cri.Mount{HostPath: shared, ContainerPath: "/run"}),
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			Privileged:       c.privileged,
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}})
	require.NoError(t, err)
	_, err = s.n.Runtime.StartContainer(t.Context(), &cri.StartContainerRequest{ContainerId: created.GetContainerId()})
	require.NoError(t, err)
	return func(ctx context.Context, command ...string) (string, error) {
		reply, err := s.n.Runtime.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: created.GetContainerId(), Cmd: command, Timeout: int64(node.Patience.Seconds())})
		if err == nil && reply.GetExitCode() != 0 {
			err = fmt.Errorf("%q: exit code %d: %s", command, reply.GetExitCode(), reply.GetStderr())
		}
		return string(reply.GetStdout()), err
	}
}
