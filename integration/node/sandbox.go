package node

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
)

// Sandbox is a pod made as kubelet would make it. Kubelet itself cannot run on
// a v2 hierarchy whose controllers are bound to v1.
type Sandbox struct {
	Config *cri.PodSandboxConfig

	n  *Node
	id string
}

// NewSandbox returns a pod that has yet to run.
func (n *Node) NewSandbox() *Sandbox {
	uid := strings.ToLower(rand.Text())
	return &Sandbox{n: n, Config: &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: "default", Name: "ci", Uid: uid},
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    "/kubepods/besteffort/pod" + uid,
			SecurityContext: &cri.LinuxSandboxSecurityContext{Privileged: true},
		},
	}}
}

// UID returns the pod's.
func (s *Sandbox) UID() string { return s.Config.GetMetadata().GetUid() }

// Allocate makes GPUs for a container the one entry of kubelet's device checkpoint.
func (s *Sandbox) Allocate(tb testing.TB, container string, uuids ...string) {
	tb.Helper()
	WriteCheckpoint(tb, s.Entry(container, uuids...))
}

// CheckpointEntry is an allocation as kubelet records it.
type CheckpointEntry struct {
	PodUID, ContainerName, ResourceName string
	DeviceIDs                           map[string][]string
}

// Entry returns the record of GPUs for one of the pod's containers.
func (s *Sandbox) Entry(container string, uuids ...string) CheckpointEntry {
	return CheckpointEntry{s.UID(), container, GPUResource, map[string][]string{"-1": uuids}}
}

// WriteCheckpoint replaces kubelet's device checkpoint.
func WriteCheckpoint(tb testing.TB, entries ...CheckpointEntry) {
	tb.Helper()
	file, err := json.Marshal(map[string]any{"Data": map[string]any{"PodDeviceEntries": entries}})
	require.NoError(tb, err)
	require.NoError(tb, WriteFile(DeviceCheckpoint, string(file)))
}

// Run starts the pod, and removes it when the test ends.
func (s *Sandbox) Run(tb testing.TB, runtime Runtime) {
	tb.Helper()
	reply, err := s.n.Runtime.RunPodSandbox(tb.Context(), &cri.RunPodSandboxRequest{Config: s.Config, RuntimeHandler: string(runtime)})
	require.NoError(tb, err)
	s.id = reply.GetPodSandboxId()
	tb.Cleanup(func() { s.Remove(tb) })
}

// Remove stops and removes the pod, if it is still there.
func (s *Sandbox) Remove(tb testing.TB) {
	tb.Helper()
	_, err := s.n.Runtime.RemovePodSandbox(context.WithoutCancel(tb.Context()), &cri.RemovePodSandboxRequest{PodSandboxId: s.id})
	require.NoError(tb, err)
}

// CRIContainer is a container of a [Sandbox].
type CRIContainer struct {
	Name, Image string
	Command     []string
	Privileged  bool
	Mounts      []*cri.Mount
	CDIDevices  []*cri.CDIDevice
}

// Create returns the ID of a container that has yet to start.
func (s *Sandbox) Create(tb testing.TB, c CRIContainer) string {
	tb.Helper()
	image := &cri.ImageSpec{Image: c.Image}
	if status, _ := s.n.Images.ImageStatus(tb.Context(), &cri.ImageStatusRequest{Image: image}); status.GetImage() == nil {
		_, err := s.n.Images.PullImage(tb.Context(), &cri.PullImageRequest{Image: image})
		require.NoError(tb, err)
	}
	// The pod's containers share /run, and with it Docker's socket.
	shared := "/run/emptydirs/" + s.UID()
	require.NoError(tb, os.MkdirAll(shared, 0o755))
	created, err := s.n.Runtime.CreateContainer(tb.Context(), &cri.CreateContainerRequest{PodSandboxId: s.id, SandboxConfig: s.Config, Config: &cri.ContainerConfig{
		Metadata:   &cri.ContainerMetadata{Name: c.Name},
		Image:      image,
		Command:    c.Command,
		Mounts:     append(c.Mounts, &cri.Mount{HostPath: shared, ContainerPath: "/run"}),
		CDIDevices: c.CDIDevices,
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			Privileged:       c.Privileged,
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}})
	require.NoError(tb, err)
	return created.GetContainerId()
}

// Start creates and starts a container.
func (s *Sandbox) Start(tb testing.TB, c CRIContainer) Exec {
	tb.Helper()
	id := s.Create(tb, c)
	_, err := s.n.Runtime.StartContainer(tb.Context(), &cri.StartContainerRequest{ContainerId: id})
	require.NoError(tb, err)
	return s.n.InContainer(id)
}

// InContainer returns an Exec that goes through CRI.
func (n *Node) InContainer(id string) Exec {
	return func(ctx context.Context, command ...string) (string, error) {
		reply, err := n.Runtime.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: id, Cmd: command, Timeout: int64(Patience.Seconds())})
		if err == nil && reply.GetExitCode() != 0 {
			err = fmt.Errorf("%q: exit code %d: %s", command, reply.GetExitCode(), reply.GetStderr())
		}
		return string(reply.GetStdout()), err
	}
}
