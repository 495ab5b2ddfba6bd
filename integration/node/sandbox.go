package node

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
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
		Labels:   map[string]string{"io.kubernetes.pod.uid": uid},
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
	require.NoError(tb, s.TryRun(tb.Context(), runtime))
	tb.Cleanup(func() { s.Remove(tb) })
}

// TryRun starts the pod.
func (s *Sandbox) TryRun(ctx context.Context, runtime Runtime) error {
	reply, err := s.n.Runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: s.Config, RuntimeHandler: string(runtime)})
	s.id = reply.GetPodSandboxId()
	return err
}

// Remove stops and removes the pod, if it is still there.
func (s *Sandbox) Remove(tb testing.TB) {
	tb.Helper()
	require.NoError(tb, s.TryRemove(context.WithoutCancel(tb.Context())))
}

// TryRemove goes by the pod's label, since a start that failed can leave a sandbox whose ID nobody was told.
func (s *Sandbox) TryRemove(ctx context.Context) error {
	listing, err := s.n.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{LabelSelector: s.Config.GetLabels()}})
	for _, sandbox := range listing.GetItems() {
		_, removeErr := s.n.Runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		err = errors.Join(err, removeErr)
	}
	return err
}

// CRIContainer is a container of a [Sandbox].
type CRIContainer struct {
	Name, Image string
	Command     []string
	Privileged  bool
	Env         []*cri.KeyValue
	Mounts      []*cri.Mount
	CDIDevices  []*cri.CDIDevice
}

// Create returns the ID of a container that has yet to start.
func (s *Sandbox) Create(tb testing.TB, c CRIContainer) string {
	tb.Helper()
	id, err := s.create(tb.Context(), c)
	require.NoError(tb, err)
	return id
}

// Cycle creates and starts a container, and after meanwhile stops it with a second of grace and removes it.
func (s *Sandbox) Cycle(ctx context.Context, c CRIContainer, meanwhile func(context.Context) error) error {
	id, err := s.create(ctx, c)
	if err != nil {
		return err
	}
	if _, err := s.n.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: id}); err != nil {
		return err
	}
	if err := meanwhile(ctx); err != nil {
		return err
	}
	_, stopErr := s.n.Runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: id, Timeout: 1})
	_, err = s.n.Runtime.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: id})
	return errors.Join(stopErr, err)
}

func (s *Sandbox) create(ctx context.Context, c CRIContainer) (string, error) {
	image := &cri.ImageSpec{Image: c.Image}
	if status, _ := s.n.Images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: image}); status.GetImage() == nil {
		if _, err := s.n.Images.PullImage(ctx, &cri.PullImageRequest{Image: image}); err != nil {
			return "", err
		}
	}
	// The pod's containers share /run, and with it Docker's socket.
	shared := "/run/emptydirs/" + s.UID()
	if err := os.MkdirAll(shared, 0o755); err != nil {
		return "", err
	}
	created, err := s.n.Runtime.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: s.id, SandboxConfig: s.Config, Config: &cri.ContainerConfig{
		Metadata:   &cri.ContainerMetadata{Name: c.Name},
		Image:      image,
		Command:    c.Command,
		Envs:       c.Env,
		Mounts:     append(c.Mounts, &cri.Mount{HostPath: shared, ContainerPath: "/run"}),
		CDIDevices: c.CDIDevices,
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			Privileged:       c.Privileged,
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}})
	return created.GetContainerId(), err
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
		reply, err := n.Runtime.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: id, Cmd: command, Timeout: int64(Timeout().Seconds())})
		if err == nil && reply.GetExitCode() != 0 {
			err = fmt.Errorf("%q: exit code %d: %s", command, reply.GetExitCode(), reply.GetStderr())
		}
		return string(reply.GetStdout()), err
	}
}
