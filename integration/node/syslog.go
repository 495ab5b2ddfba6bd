package node

import (
	"context"
	"net"
	"slices"
	"sync"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const maxSyslogMessageSize = 64 << 10

// Syslog records the messages that are sent to the node's syslog socket, as a log shipper would.
type Syslog struct {
	// mu guards lines. No other lock is taken and no I/O is done while it is held.
	mu    sync.Mutex
	lines []string
}

func (s *Syslog) start(ctx context.Context) error {
	conn, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", paths.Syslog)
	if err != nil {
		return err
	}
	go s.receive(conn)
	return nil
}

// receive records messages until a read fails.
func (s *Syslog) receive(conn net.PacketConn) {
	buffer := make([]byte, maxSyslogMessageSize)
	for {
		size, _, err := conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		s.mu.Lock()
		s.lines = append(s.lines, string(buffer[:size]))
		s.mu.Unlock()
	}
}

// Lines returns all the messages that have been received so far.
func (s *Syslog) Lines() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.lines)
}
