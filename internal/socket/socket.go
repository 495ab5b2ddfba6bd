// Package socket opens the Unix sockets that gpuguard serves.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpuguard/gpuguard/internal/paths"
)

// Listen listens on a Unix socket that only root can use. It replaces a stale socket
// file that a crash left behind, and fails if another server still listens on the path.
func Listen(ctx context.Context, path string) (net.Listener, error) {
	if conn, err := new(net.Dialer).DialContext(ctx, "unix", path); err == nil {
		return nil, errors.Join(fmt.Errorf("another process already serves %s", path), conn.Close())
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}

	listener, err := new(net.ListenConfig).Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// RemoveIfDead removes a socket file if no server listens on it.
func RemoveIfDead(ctx context.Context, path string) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}

// PeerPID returns the ID of the process at the other end of a Unix socket connection.
func PeerPID(conn net.Conn) (int32, error) {
	unixConn, isUnix := conn.(*net.UnixConn)
	if !isUnix {
		return 0, errors.New("not a Unix socket")
	}
	raw, err := unixConn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *syscall.Ucred
	var sockoptErr error
	controlErr := raw.Control(func(fd uintptr) {
		peer, sockoptErr = syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	})
	if err := errors.Join(controlErr, sockoptErr); err != nil {
		return 0, err
	}
	return peer.Pid, nil
}

// Path converts an endpoint in the format of kubelet's config, such as "unix:///var/run/a.sock", to a canonical path.
func Path(endpoint string) string {
	if endpoint == "" {
		return ""
	}
	path := filepath.Clean(strings.TrimPrefix(endpoint, "unix://"))
	// /var/run is a symbolic link to /run.
	if rest, ok := strings.CutPrefix(path, "/var/run/"); ok {
		return "/run/" + rest
	}
	return path
}

// IsGate reports whether an endpoint is the gate's socket.
func IsGate(endpoint string) bool { return Path(endpoint) == paths.GateSocket }
