package agent

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/containerd/log"
	"golang.org/x/net/netutil"

	"github.com/gpuguard/gpuguard/internal/clock"
)

const (
	metricsRequestTimeout = 2 * time.Second
	metricsReplyTimeout   = 15 * time.Second
	maxMetricsConnections = 16
)

// serveMetrics serves the metrics at metrics.address until ctx ends, and restarts the server when
// that setting changes. If it cannot listen, it retries, and the rest of the agent keeps running.
func (a *agent) serveMetrics(ctx context.Context) {
	var (
		server        *http.Server
		serverAddress string // Empty while no server runs.
		failedAddress string // The address whose error has already been logged.
	)
	stopServer := func() {
		if server != nil {
			_ = server.Close()
		}
		server = nil
		serverAddress = ""
	}
	defer stopServer()

	for {
		address := a.config.Current(ctx).Metrics.Address
		if address != serverAddress {
			stopServer()
			var err error
			if address != "" {
				server, err = a.startMetricsServer(ctx, address)
			}
			if err == nil {
				serverAddress = address
				failedAddress = ""
			} else if failedAddress != address {
				failedAddress = address
				log.G(ctx).WithError(err).Error("cannot serve metrics; retrying")
			}
		}
		if !clock.Sleep(ctx, configPollInterval) {
			return
		}
	}
}

func (a *agent) startMetricsServer(ctx context.Context, address string) (*http.Server, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	server := &http.Server{
		Handler:      a.metrics.Handler(),
		ReadTimeout:  metricsRequestTimeout,
		WriteTimeout: metricsReplyTimeout,
	}
	server.SetKeepAlivesEnabled(false)
	// Any local user can connect. The limit keeps such users from using up the file descriptors
	// that the agent needs to deliver notices.
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxMetricsConnections)) }()
	return server, nil
}
