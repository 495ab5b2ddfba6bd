package journal

import (
	"context"
	"encoding/json"
	"fmt"
	"log/syslog"
	"net"
	"time"
)

// syslogTimeout limits a write, so that a log daemon that has stopped reading cannot block the journal.
// [syslog.Dial] is not used, because its writes have no timeout.
const syslogTimeout = 100 * time.Millisecond

// writeSyslog sends an entry to the system log as one line of JSON, so that a log shipper can collect it.
func writeSyslog(ctx context.Context, socket string, entry Entry) error {
	line, err := json.Marshal(entry)
	if err != nil {
		return err
	}
	conn, err := new(net.Dialer).DialContext(context.WithoutCancel(ctx), "unixgram", socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetWriteDeadline(time.Now().Add(syslogTimeout)); err != nil {
		return err
	}

	const priority = syslog.LOG_DAEMON | syslog.LOG_NOTICE
	timestamp := entry.Time.Local().Format(time.Stamp)
	_, err = fmt.Fprintf(conn, "<%d>%s gpuguard: %s\n", priority, timestamp, line)
	return err
}
