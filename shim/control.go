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

// journalDelayPerShim is how long journal entries are delayed after a notice, for each shim
// that receives the notice. Writing one pod's journal entries and Events takes more time than
// signalling another pod, so the signals of all pods go first.
const journalDelayPerShim = 3 * time.Millisecond

// controlServer implements [api.ShimService] on the shim's control socket.
type controlServer struct {
	ctx            context.Context
	supervisor     *checkpoint.Supervisor
	journal        *journal.Queue
	refreshDevices func(context.Context) error

	// mu guards server. It is held while the socket is created and while the server is
	// closed. No other lock of gpuguard is taken while it is held.
	mu     sync.Mutex
	server *ttrpc.Server
}

// socketPaths returns the sockets of the shim that serves the bundle in the working directory.
// The control socket is named after the task socket, so that the "delete" command can find the
// control socket after the shim has crashed.
func socketPaths() (task, control string, err error) {
	address, err := ctrshim.ReadAddress(addressFile)
	task = socket.Path(address)
	control = filepath.Join(paths.ShimSockets, filepath.Base(address)+".sock")
	return task, control, err
}

// serve starts the server if it is not running yet. A failure is only logged: without the
// server the pod is still fenced, and still gets its checkpoint signal when it is stopped.
func (c *controlServer) serve() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.server != nil {
		return
	}
	if err := c.listenLocked(); err != nil {
		log.G(c.ctx).WithError(err).
			Error("cannot start the control server: this pod will not be notified of notices or new devices")
	}
}

func (c *controlServer) listenLocked() error {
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
			log.G(c.ctx).WithError(err).
				Error("the control server failed: this pod will no longer be notified of notices or new devices")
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
	signalled := c.supervisor.ReadNotices()
	return &api.ReadNoticesResponse{Signalled: uint32(signalled)}, nil
}

func (c *controlServer) AwaitJobs(ctx context.Context, _ *api.AwaitJobsRequest) (*api.AwaitJobsResponse, error) {
	awaitErr := c.supervisor.AwaitSaves(ctx)
	// The agent makes the last Events from the journal, so the entries must be stored before the reply.
	flushErr := c.journal.Flush(ctx)
	return &api.AwaitJobsResponse{}, errors.Join(awaitErr, flushErr)
}

func (c *controlServer) SurveyDevices(ctx context.Context, _ *api.SurveyDevicesRequest) (*api.SurveyDevicesResponse, error) {
	return &api.SurveyDevicesResponse{}, c.refreshDevices(ctx)
}
