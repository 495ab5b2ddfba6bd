package journal

import (
	"context"
	"encoding/json"
	"fmt"
	"log/syslog"
	"net"
	"time"
)

// syslogTimeout is why this is not [syslog.Dial], whose writes have none: a log
// daemon that has stopped reading must not keep an entry off the disk.
const syslogTimeout = 100 * time.Millisecond

// writeSyslog sends an entry as one line of JSON, for a log shipper to take off the node.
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
	_, err = fmt.Fprintf(conn, "<%d>%s gpuguard: %s\n", syslog.LOG_DAEMON|syslog.LOG_NOTICE, entry.Time.Local().Format(time.Stamp), line)
	return err
}
