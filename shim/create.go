package shim

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/nvidia"
	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

// Create edits the spec and then lets the stock service create the container.
// Whatever gpuguard can refuse, it refuses before runc has made anything.
func (s *service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (_ *taskapi.CreateTaskResponse, err error) {
	defer s.pendingCreates.begin(r.GetID())()
	defer func() {
		if err != nil {
			s.supervisor.Remove(r.GetID())
		}
	}()
	c, err := s.prepareBundle(ctx, r)
	if err != nil {
		return nil, errgrpc.ToGRPC(fmt.Errorf("gpuguard: %w", err))
	}
	created, err := s.TTRPCTaskService.Create(ctx, r)
	if err != nil {
		return nil, err
	}
	c.pid = int(created.GetPid())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[r.GetID()] = c
	return created, nil
}

func (s *service) prepareBundle(ctx context.Context, r *taskapi.CreateTaskRequest) (c *container, err error) {
	if r.Options, err = translateOptions(r.GetOptions()); err != nil {
		return nil, err
	}
	path := filepath.Join(r.GetBundle(), "config.json")
	original, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var refusal error
	edited, changed, err := editJSON(original, func(spec *specs.Spec) { c, refusal = s.prepare(ctx, r, spec) })
	if err != nil || refusal != nil || !changed {
		return c, cmp.Or(refusal, err)
	}
	return c, os.WriteFile(path, edited, 0o600)
}

func (s *service) prepare(ctx context.Context, r *taskapi.CreateTaskRequest, spec *specs.Spec) (_ *container, refusal error) {
	namespace, _ := namespaces.Namespace(ctx)
	who := workload.Identify(namespace, r.GetID(), spec.Annotations)
	defer func() {
		if refusal != nil && isNewRefusal(paths.Refusals, who, refusal) {
			s.record(journal.Entry{Kind: journal.KindStartRefused, Cause: journal.CauseStartRefused, Pod: who.Pod, Container: who.Name, Message: refusal.Error()})
		}
	}()
	ctx = log.WithLogger(ctx, log.G(ctx).WithFields(log.Fields{"pod": who.Pod.String(), "container": who.Name}))
	settings := s.config.Current(ctx)
	defaults, err := settings.Checkpoint.Annotations()
	if err != nil {
		return nil, err
	}
	asked, err := config.ParseAnnotations(spec.Annotations, defaults, who.Role != workload.Standalone)
	if err != nil {
		return nil, err
	}
	creation := checkpoint.CreateOptions{
		Container: who,
		Policy:    asked.Checkpoint,
		Spec:      spec,
		Bundle:    r.GetBundle(),
		// A container with a terminal has only the one stream.
		LogPath: cmp.Or(r.GetStderr(), r.GetStdout()),
	}
	if err := s.supervisor.Admit(creation); err != nil {
		return nil, err
	}

	runtime := runtimeBinary(r.GetOptions())
	guard, err := s.fenceFor(ctx, settings, who, asked.GPUs, runtime)
	if err != nil {
		return nil, err
	}
	c := &container{bundle: r.GetBundle()}
	c.fence, err = guard.Edit(ctx, nvidia.CreateOptions{
		Container: who, Spec: spec, Bundle: r.GetBundle(), Runtime: runtime, NoNested: asked.NoNested,
	})
	if err != nil {
		return c, err
	}
	s.supervisor.Add(ctx, creation)
	if who.Role != workload.Sandbox {
		s.control.serve()
	}
	return c, nil
}

func (s *service) fenceFor(ctx context.Context, settings config.Config, who workload.Container, requested []string, runtime string) (*nvidia.Fence, error) {
	s.mu.Lock()
	guard := s.podFence
	s.mu.Unlock()
	if guard != nil && who.Role == workload.Member {
		return guard, nil
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	host := nvidia.HostConfig{
		GPUDir: inventory.ProcDir,
		Kubelet: allocation.Kubelet{
			DevicePluginDir: allocation.DevicePluginDir,
			RootDir:         settings.Kubelet.LoadRootDir(),
			Fallback:        queryPodDevices,
		},
		HookPath:       filepath.Join(filepath.Dir(self), paths.HookBinary),
		UnifiedCgroups: cgroup.Unified(),
		Runtime:        runtime,
		ScanPath:       paths.GPUScan,
		Rescan:         requestGPUScan,
		Record:         s.record,
	}
	if guard, err = nvidia.NewFence(ctx, host, settings.Fence, who, requested); err != nil {
		return nil, err
	}
	if who.Role != workload.Standalone {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.podFence = guard
	}
	return guard, nil
}

// editJSON returns the original bytes where the edit changes nothing, and so
// keeps any fields that a newer containerd knows and this shim does not.
func editJSON[T any](original []byte, edit func(*T)) (result []byte, changed bool, err error) {
	var value T
	if err := json.Unmarshal(original, &value); err != nil {
		return nil, false, err
	}
	before, err := json.Marshal(&value)
	if err != nil {
		return nil, false, err
	}
	edit(&value)
	after, err := json.Marshal(&value)
	if err != nil || bytes.Equal(before, after) {
		return original, false, err
	}
	return after, true, nil
}
