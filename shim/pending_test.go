package shim

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/config"
)

// slowTaskService is a fake upstream service whose Create blocks until finishCreate is closed.
// The container exists only after that, and can be deleted only after it has been killed.
type slowTaskService struct {
	taskapi.TTRPCTaskService

	finishCreate chan struct{}
	exists       atomic.Bool
	killed       atomic.Bool
}

func (s *slowTaskService) Create(context.Context, *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	<-s.finishCreate
	s.exists.Store(true)
	return &taskapi.CreateTaskResponse{}, nil
}

func (s *slowTaskService) State(context.Context, *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	if !s.exists.Load() {
		return nil, errdefs.ErrNotFound
	}
	return &taskapi.StateResponse{Status: task.Status_CREATED}, nil
}

func (s *slowTaskService) Kill(context.Context, *taskapi.KillRequest) (*emptypb.Empty, error) {
	s.killed.Store(true)
	return &emptypb.Empty{}, nil
}

func (s *slowTaskService) Delete(ctx context.Context, _ *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	if ctx.Err() != nil || !s.killed.Load() {
		return nil, errdefs.ErrNotFound
	}
	existed := s.exists.Swap(false)
	if !existed {
		return nil, errdefs.ErrNotFound
	}
	return &taskapi.DeleteResponse{}, nil
}

func TestDeleteDuringCreateLeavesNoContainer(t *testing.T) {
	dir := t.TempDir()
	source := &config.Source{Path: filepath.Join(dir, "config.toml"), LastGoodPath: filepath.Join(dir, "last-good.toml")}
	require.NoError(t, os.WriteFile(source.Path, []byte("fence.mode = 'off'\ncheckpoint.mode = 'off'\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte("{}"), 0o600))

	synctest.Test(t, func(t *testing.T) {
		upstream := &slowTaskService{finishCreate: make(chan struct{})}
		s := &service{
			TTRPCTaskService: upstream,
			config:           source,
			containers:       map[string]*container{},
			control:          &controlServer{ctx: t.Context()},
		}
		s.supervisor = checkpoint.NewSupervisor(t.Context(), checkpoint.Env{
			Config: func() config.Checkpoint { return source.Current(t.Context()).Checkpoint },
		})
		ctx, cancel := context.WithCancel(t.Context())

		go func() {
			_, err := s.Create(ctx, &taskapi.CreateTaskRequest{ID: "main", Bundle: dir})
			assert.NoError(t, err)
		}()
		synctest.Wait()
		go func() {
			_, err := s.Delete(ctx, &taskapi.DeleteRequest{ID: "main"})
			assert.NoError(t, err)
		}()
		synctest.Wait()
		cancel()
		close(upstream.finishCreate)
		synctest.Wait()
		assert.False(t, upstream.exists.Load())
	})
}
