package notice

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/api/v1"
)

// serveShim starts a fake shim that serves one method of the control protocol.
// The method calls onCall and then returns reply.
func serveShim(t *testing.T, socket, method string, reply any, onCall func(*ttrpc.Server)) {
	t.Helper()
	server, err := ttrpc.NewServer()
	require.NoError(t, err)
	handle := func(context.Context, func(any) error) (any, error) {
		onCall(server)
		return reply, nil
	}
	server.Register("gpuguard.control.v1.Shim", map[string]ttrpc.Method{method: handle})
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	go func() { _ = server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

func TestWaitForWorkloadsSucceedsWhenAShimExitsDuringTheCall(t *testing.T) {
	// Use relative paths, because the path of a Unix socket must be short.
	t.Chdir(t.TempDir())
	var called atomic.Bool
	serveShim(t, "shim.sock", "AwaitJobs", &api.AwaitJobsResponse{}, func(server *ttrpc.Server) {
		called.Store(true)
		_ = server.Close()
		<-t.Context().Done()
	})
	require.NoError(t, WaitForWorkloads(t.Context(), "."))
	assert.True(t, called.Load())
}

// The stuck shims reply only after the last shim has been called.
func TestBroadcastIsNotBlockedByStuckShims(t *testing.T) {
	t.Chdir(t.TempDir())
	lastCalled := make(chan struct{})
	stuck := runtime.NumCPU() + 2
	reply := &api.ReadNoticesResponse{Signalled: 1}
	for i := range stuck {
		serveShim(t, fmt.Sprint(i, ".sock"), "ReadNotices", reply, func(*ttrpc.Server) { <-lastCalled })
	}
	serveShim(t, "last.sock", "ReadNotices", reply, func(*ttrpc.Server) { close(lastCalled) })
	signalled, err := Broadcast(t.Context(), ".")
	require.NoError(t, err)
	assert.Equal(t, stuck+1, signalled)
}
