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

// serveMetrics follows metrics.address. A port that is taken costs nothing but the metrics.
func (a *agent) serveMetrics(ctx context.Context) error {
	var (
		server            *http.Server
		serving, reported string
	)
	stop := func() {
		if server != nil {
			_ = server.Close()
		}
		server, serving = nil, ""
	}
	defer stop()
	for {
		if address := a.config.Current(ctx).Metrics.Address; address != serving {
			var err error
			if stop(); address != "" {
				server, err = a.listenForScrapes(ctx, address)
			}
			if err == nil {
				serving, reported = address, ""
			} else if reported != address {
				reported = address
				log.G(ctx).WithError(err).Error("cannot serve metrics; trying on")
			}
		}
		if !clock.Sleep(ctx, settingsPeriod) {
			return nil
		}
	}
}

func (a *agent) listenForScrapes(ctx context.Context, address string) (*http.Server, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: a.metrics.Handler(), ReadTimeout: metricsRequestTimeout, WriteTimeout: metricsReplyTimeout}
	server.SetKeepAlivesEnabled(false)
	// Any local user can connect, and must not use up the descriptors that notices need.
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxMetricsConnections)) }()
	return server, nil
}
