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

// Create edits the spec, and then calls the upstream service to create the container.
// All of gpuguard's checks run first, so runc has created nothing when a container is refused.
func (s *service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (_ *taskapi.CreateTaskResponse, err error) {
	done := s.pendingCreates.begin(r.GetID())
	defer done()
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

// prepareBundle translates the request's options in place, and edits the bundle's config.json.
func (s *service) prepareBundle(ctx context.Context, r *taskapi.CreateTaskRequest) (*container, error) {
	options, err := translateOptions(r.GetOptions())
	if err != nil {
		return nil, err
	}
	r.Options = options

	path := filepath.Join(r.GetBundle(), "config.json")
	original, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var (
		c       *container
		refusal error
	)
	edited, changed, err := editJSON(original, func(spec *specs.Spec) {
		c, refusal = s.prepareSpec(ctx, r, spec)
	})
	if refusal != nil {
		return nil, refusal
	}
	if err != nil {
		return nil, err
	}
	if !changed {
		return c, nil
	}
	return c, os.WriteFile(path, edited, 0o600)
}

// prepareSpec checks that the container may start, lets Fence and Checkpoint edit its spec, and
// registers it with the supervisor. Any error refuses the container, and is recorded in the journal.
func (s *service) prepareSpec(ctx context.Context, r *taskapi.CreateTaskRequest, spec *specs.Spec) (_ *container, refusal error) {
	namespace, _ := namespaces.Namespace(ctx)
	identity := workload.Identify(namespace, r.GetID(), spec.Annotations)
	defer func() {
		if refusal != nil {
			s.recordRefusal(identity, refusal)
		}
	}()
	logger := log.G(ctx).WithFields(log.Fields{"pod": identity.Pod.String(), "container": identity.Name})
	ctx = log.WithLogger(ctx, logger)

	cfg := s.config.Current(ctx)
	annotations, err := s.readAnnotations(ctx, cfg, identity, spec.Annotations)
	if err != nil {
		return nil, err
	}

	runtime := runtimeBinary(r.GetOptions())
	fence, err := s.fenceFor(ctx, cfg, identity, annotations.GPUs, runtime)
	if err != nil {
		return nil, err
	}
	fenced, err := fence.Edit(ctx, nvidia.CreateOptions{
		Container: identity,
		Spec:      spec,
		Bundle:    r.GetBundle(),
		Runtime:   runtime,
		NoNested:  annotations.NoNested,
	})
	if err != nil {
		return nil, err
	}

	s.supervisor.Add(ctx, checkpoint.CreateOptions{
		Container: identity,
		Policy:    annotations.Checkpoint,
		HasGPUs:   fenced.HasGPUs(spec),
		Spec:      spec,
		Bundle:    r.GetBundle(),
		// A container with a terminal has no separate stderr.
		LogPath: cmp.Or(r.GetStderr(), r.GetStdout()),
	})
	s.control.serve()
	return &container{bundle: r.GetBundle(), fence: fenced}, nil
}

// readAnnotations parses a container's annotations. An invalid annotation is an error only if its feature is in enforce mode.
func (s *service) readAnnotations(
	ctx context.Context, cfg config.Config, identity workload.Container, annotations map[string]string,
) (config.Annotations, error) {
	defaults, err := cfg.Checkpoint.Annotations()
	if err != nil {
		return config.Annotations{}, err
	}
	parsed, invalid := config.ParseAnnotations(annotations, defaults, identity.Role != workload.Standalone)
	for _, annotation := range invalid {
		mode := cfg.Checkpoint.Mode
		if annotation.ForFence {
			mode = cfg.Fence.Mode
		}
		if mode == config.Enforce {
			return config.Annotations{}, annotation.Err
		}
		log.G(ctx).WithError(annotation.Err).Warn("ignoring an invalid annotation")
		// Every container of a pod has the pod's annotations, so they are recorded only for the sandbox.
		if mode == config.Audit && identity.Role != workload.Member {
			text := "audit: would refuse the pod: " + annotation.Err.Error()
			s.record(journal.Entry{Kind: journal.KindAudit, Pod: identity.Pod, Message: text})
		}
	}
	return parsed, nil
}

// fenceFor returns the fence for a container. The containers of a pod share one fence, which is
// normally created with the pod's sandbox. A standalone container gets its own fence.
func (s *service) fenceFor(
	ctx context.Context, cfg config.Config, identity workload.Container, requestedGPUs []string, runtime string,
) (*nvidia.Fence, error) {
	s.mu.Lock()
	podFence := s.podFence
	s.mu.Unlock()
	if podFence != nil && identity.Role == workload.Member {
		return podFence, nil
	}

	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	host := nvidia.HostConfig{
		GPUDir: inventory.ProcDir,
		Kubelet: allocation.Kubelet{
			DevicePluginDir: allocation.DevicePluginDir,
			RootDir:         cfg.Kubelet.LoadRootDir(),
			Fallback:        queryPodDevices,
		},
		HookPath:       filepath.Join(filepath.Dir(self), paths.HookBinary),
		UnifiedCgroups: cgroup.Unified(),
		Runtime:        runtime,
		ScanPath:       paths.GPUScan,
		Rescan:         requestGPUScan,
		Record:         s.record,
	}
	fence, err := nvidia.NewFence(ctx, host, cfg.Fence, identity, requestedGPUs)
	if err != nil {
		return nil, err
	}

	if identity.Role != workload.Standalone {
		s.mu.Lock()
		s.podFence = fence
		s.mu.Unlock()
	}
	return fence, nil
}

// editJSON decodes a JSON document, calls edit on the value, and encodes the value again.
// If edit changes nothing, editJSON returns the original bytes. This keeps any fields that
// a newer containerd knows and this shim does not.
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
	if err != nil {
		return original, false, err
	}
	if bytes.Equal(before, after) {
		return original, false, nil
	}
	return after, true, nil
}
