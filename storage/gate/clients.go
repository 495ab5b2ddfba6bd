package gate

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/storage/api"
)

// clientLog takes the place of gRPC's credentials, which alone see a new connection's socket.
type clientLog struct {
	credentials.TransportCredentials

	began time.Time
	// mu guards pids. No other lock is taken while it is held.
	mu   sync.Mutex
	pids []int32
}

func newClientLog() *clientLog {
	return &clientLog{TransportCredentials: insecure.NewCredentials(), began: time.Now()}
}

func (c *clientLog) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	// A client in another PID namespace has none.
	if pid, _ := socket.PeerPID(conn); pid > 0 {
		c.mu.Lock()
		c.pids = append(slices.DeleteFunc(c.pids, func(known int32) bool {
			return known == pid || errors.Is(syscall.Kill(int(known), 0), syscall.ESRCH)
		}), pid)
		c.mu.Unlock()
	}
	return c.TransportCredentials.ServerHandshake(conn)
}

func (c *clientLog) list(context.Context, struct{}) (api.Clients, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return api.Clients{PIDs: slices.Clone(c.pids), Uptime: time.Since(c.began)}, nil
}
