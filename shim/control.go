package shim

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	ctrshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"

	"github.com/gpuguard/gpuguard/hooks/checkpoint"
	"github.com/gpuguard/gpuguard/internal/api/v1"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
)

// journalDelayPerShim is how long the records of a notice wait, for each shim that hears of
// it. One pod's journal entries and Events cost more than another's signal.
const journalDelayPerShim = 3 * time.Millisecond

// controlServer is the shim's end of the control protocol.
type controlServer struct {
	ctx            context.Context
	supervisor     *checkpoint.Supervisor
	journal        *journal.Queue
	refreshDevices func(context.Context) error

	mu     sync.Mutex
	server *ttrpc.Server
}

// socketPaths returns those of the shim that serves the bundle in the working directory. The control
// socket is named after the task socket, so that "delete" can find it when that shim has crashed.
func socketPaths() (task, control string, err error) {
	address, err := ctrshim.ReadAddress(addressFile)
	return socket.Path(address), filepath.Join(paths.ShimSockets, filepath.Base(address)+".sock"), err
}

// serve starts the server unless it runs. Without it the pod is still fenced
// and saves on a stop, so a failure is not the container's.
func (c *controlServer) serve() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.server != nil {
		return
	}
	if err := c.listen(); err != nil {
		log.G(c.ctx).WithError(err).Error("this pod will hear of no notices or new devices")
	}
}

func (c *controlServer) listen() error {
	_, path, err := socketPaths()
	if err != nil {
		return err
	}
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	listener, err := socket.Listen(c.ctx, path)
	if err != nil {
		return err
	}
	api.RegisterShimService(server, c)
	c.server = server
	go func() {
		if err := server.Serve(c.ctx, listener); !errors.Is(err, ttrpc.ErrServerClosed) {
			log.G(c.ctx).WithError(err).Error("this pod will hear of no more notices or new devices")
		}
	}()
	return nil
}

func (c *controlServer) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.server != nil {
		_ = c.server.Close()
	}
}

func (c *controlServer) ReadNotices(_ context.Context, r *api.ReadNoticesRequest) (*api.ReadNoticesResponse, error) {
	c.journal.Delay(time.Duration(r.GetShims()) * journalDelayPerShim)
	return &api.ReadNoticesResponse{Signalled: uint32(c.supervisor.ReadNotices())}, nil
}

func (c *controlServer) AwaitJobs(ctx context.Context, _ *api.AwaitJobsRequest) (*api.AwaitJobsResponse, error) {
	// The agent sends the last Events from the journal.
	return &api.AwaitJobsResponse{}, errors.Join(c.supervisor.AwaitShutdown(ctx), c.journal.Flush(ctx))
}

func (c *controlServer) SurveyDevices(ctx context.Context, _ *api.SurveyDevicesRequest) (*api.SurveyDevicesResponse, error) {
	return &api.SurveyDevicesResponse{}, c.refreshDevices(ctx)
}
