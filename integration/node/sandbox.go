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

// Sandbox is a pod that a test creates directly through CRI, the way kubelet would. A [CgroupV2] node needs this,
// because kubelet cannot run on a v2 hierarchy whose controllers are bound to v1.
type Sandbox struct {
	Config *cri.PodSandboxConfig

	node *Node
	id   string
}

// NewSandbox returns a pod that is not running yet.
func (n *Node) NewSandbox() *Sandbox {
	uid := strings.ToLower(rand.Text())
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: "default", Name: "ci", Uid: uid},
		Labels:   map[string]string{podUIDLabel: uid},
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent:    "/kubepods/besteffort/pod" + uid,
			SecurityContext: &cri.LinuxSandboxSecurityContext{Privileged: true},
		},
	}
	return &Sandbox{Config: config, node: n}
}

// UID returns the pod's UID.
func (s *Sandbox) UID() string { return s.Config.GetMetadata().GetUid() }

// Allocate replaces kubelet's device checkpoint with a single entry, which allocates the GPUs to a container of the pod.
func (s *Sandbox) Allocate(tb testing.TB, container string, uuids ...string) {
	tb.Helper()
	WriteCheckpoint(tb, s.Entry(container, uuids...))
}

// CheckpointEntry is an allocation in kubelet's device checkpoint. The field names are kubelet's JSON keys.
type CheckpointEntry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	// DeviceIDs lists the devices by NUMA node. The key "-1" is for devices that have no NUMA node.
	DeviceIDs map[string][]string
}

// Entry returns a checkpoint entry that allocates the GPUs to a container of the pod.
func (s *Sandbox) Entry(container string, uuids ...string) CheckpointEntry {
	return CheckpointEntry{
		PodUID:        s.UID(),
		ContainerName: container,
		ResourceName:  GPUResource,
		DeviceIDs:     map[string][]string{"-1": uuids},
	}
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

// TryRun starts the pod. Unlike [Sandbox.Run], it returns any error and leaves the removal to the caller.
func (s *Sandbox) TryRun(ctx context.Context, runtime Runtime) error {
	request := &cri.RunPodSandboxRequest{Config: s.Config, RuntimeHandler: string(runtime)}
	reply, err := s.node.Runtime.RunPodSandbox(ctx, request)
	s.id = reply.GetPodSandboxId()
	return err
}

// Remove stops and removes the pod, if it still exists.
func (s *Sandbox) Remove(tb testing.TB) {
	tb.Helper()
	require.NoError(tb, s.TryRemove(context.WithoutCancel(tb.Context())))
}

// TryRemove is like [Sandbox.Remove], but returns any error. It finds the sandbox by the pod's labels, because a failed
// start can leave a sandbox without returning its ID.
func (s *Sandbox) TryRemove(ctx context.Context) error {
	filter := &cri.PodSandboxFilter{LabelSelector: s.Config.GetLabels()}
	listing, err := s.node.Runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
	if err != nil {
		return err
	}
	var errs []error
	for _, sandbox := range listing.GetItems() {
		_, err := s.node.Runtime.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// CRIContainer describes a container of a [Sandbox].
type CRIContainer struct {
	Name       string
	Image      string
	Command    []string
	Privileged bool
	Env        []*cri.KeyValue
	Mounts     []*cri.Mount
	CDIDevices []*cri.CDIDevice
}

// Create creates a container without starting it, and returns its ID.
func (s *Sandbox) Create(tb testing.TB, c CRIContainer) string {
	tb.Helper()
	id, err := s.create(tb.Context(), c)
	require.NoError(tb, err)
	return id
}

// Cycle creates and starts a container, and calls whileRunning. If that succeeds, Cycle stops the container with a grace
// period of one second, and removes it.
func (s *Sandbox) Cycle(ctx context.Context, c CRIContainer, whileRunning func(context.Context) error) error {
	id, err := s.create(ctx, c)
	if err != nil {
		return err
	}
	if _, err := s.node.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: id}); err != nil {
		return err
	}
	if err := whileRunning(ctx); err != nil {
		return err
	}
	_, stopErr := s.node.Runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: id, Timeout: 1})
	_, removeErr := s.node.Runtime.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: id})
	return errors.Join(stopErr, removeErr)
}

// create pulls the container's image if containerd does not have it, creates the container, and returns its ID.
func (s *Sandbox) create(ctx context.Context, c CRIContainer) (string, error) {
	image := &cri.ImageSpec{Image: c.Image}
	status, _ := s.node.Images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: image})
	if status.GetImage() == nil {
		if _, err := s.node.Images.PullImage(ctx, &cri.PullImageRequest{Image: image}); err != nil {
			return "", err
		}
	}

	// The pod's containers share /run, so that all of them can reach Docker's socket.
	sharedDir := "/run/emptydirs/" + s.UID()
	if err := os.MkdirAll(sharedDir, 0o755); err != nil {
		return "", err
	}

	config := &cri.ContainerConfig{
		Metadata:   &cri.ContainerMetadata{Name: c.Name},
		Image:      image,
		Command:    c.Command,
		Envs:       c.Env,
		Mounts:     append(c.Mounts, &cri.Mount{HostPath: sharedDir, ContainerPath: "/run"}),
		CDIDevices: c.CDIDevices,
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			Privileged:       c.Privileged,
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}
	request := &cri.CreateContainerRequest{PodSandboxId: s.id, SandboxConfig: s.Config, Config: config}
	created, err := s.node.Runtime.CreateContainer(ctx, request)
	return created.GetContainerId(), err
}

// Start creates and starts a container, and returns an [Exec] for it.
func (s *Sandbox) Start(tb testing.TB, c CRIContainer) Exec {
	tb.Helper()
	id := s.Create(tb, c)
	_, err := s.node.Runtime.StartContainer(tb.Context(), &cri.StartContainerRequest{ContainerId: id})
	require.NoError(tb, err)
	return s.node.InContainer(id)
}

// InContainer returns an [Exec] that runs commands in a container with CRI's ExecSync.
func (n *Node) InContainer(id string) Exec {
	return func(ctx context.Context, command ...string) (string, error) {
		request := &cri.ExecSyncRequest{ContainerId: id, Cmd: command, Timeout: int64(Timeout().Seconds())}
		reply, err := n.Runtime.ExecSync(ctx, request)
		if err == nil && reply.GetExitCode() != 0 {
			err = fmt.Errorf("%q: exit code %d: %s", command, reply.GetExitCode(), reply.GetStderr())
		}
		return string(reply.GetStdout()), err
	}
}
