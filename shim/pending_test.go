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

// slowTaskService has a container only once Create has been let finish, and deletes only a dead one.
type slowTaskService struct {
	taskapi.TTRPCTaskService

	finish    chan struct{}
	has, dead atomic.Bool
}

func (s *slowTaskService) Create(context.Context, *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	<-s.finish
	s.has.Store(true)
	return &taskapi.CreateTaskResponse{}, nil
}

func (s *slowTaskService) State(context.Context, *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	if !s.has.Load() {
		return nil, errdefs.ErrNotFound
	}
	return &taskapi.StateResponse{Status: task.Status_CREATED}, nil
}

func (s *slowTaskService) Kill(context.Context, *taskapi.KillRequest) (*emptypb.Empty, error) {
	s.dead.Store(true)
	return &emptypb.Empty{}, nil
}

func (s *slowTaskService) Delete(ctx context.Context, _ *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	if ctx.Err() != nil || !s.dead.Load() || !s.has.Swap(false) {
		return nil, errdefs.ErrNotFound
	}
	return &taskapi.DeleteResponse{}, nil
}

func TestADeleteThatOvertakesItsCreateLeavesNoContainer(t *testing.T) {
	dir := t.TempDir()
	settings := &config.Source{Path: filepath.Join(dir, "config.toml"), LastGoodPath: filepath.Join(dir, "last-good.toml")}
	require.NoError(t, os.WriteFile(settings.Path, []byte("fence.mode = 'off'\ncheckpoint.mode = 'off'\n"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte("{}"), 0o600))
	synctest.Test(t, func(t *testing.T) {
		stock := &slowTaskService{finish: make(chan struct{})}
		s := &service{TTRPCTaskService: stock, config: settings, containers: map[string]*container{}, control: &controlServer{ctx: t.Context()}}
		s.supervisor = checkpoint.NewSupervisor(t.Context(), checkpoint.Env{Config: func() config.Checkpoint { return settings.Current(t.Context()).Checkpoint }})
		ctx, giveUp := context.WithCancel(t.Context())

		go func() {
			_, err := s.Create(ctx, &taskapi.CreateTaskRequest{ID: "job", Bundle: dir})
			assert.NoError(t, err)
		}()
		synctest.Wait()
		go func() {
			_, err := s.Delete(ctx, &taskapi.DeleteRequest{ID: "job"})
			assert.NoError(t, err)
		}()
		synctest.Wait()
		giveUp()
		close(stock.finish)
		synctest.Wait()
		assert.False(t, stock.has.Load())
	})
}
