package source

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/eviction"
)

const (
	// retryInterval is the wait after a failed read. Only throttling lengthens it.
	retryInterval    = time.Second
	maxRetryInterval = 8 * time.Second
)

// errUnchanged leaves a notice as it is.
var errUnchanged = errors.New("no news")

// feed is one thing that is asked again and again.
type feed struct {
	// name is that of its notice on the board.
	name     string
	interval time.Duration
	// read returns nil if nothing is announced.
	read func(context.Context) (*event, error)
}

// Watch listens to the cloud and to the node's own gauges until ctx ends. It
// first withdraws the notices of the sources that the settings leave out.
func (h Publisher) Watch(ctx context.Context, settings config.Notices, facts func() eviction.NodeConfig) {
	var feeds []feed
	if settings.Pressure {
		feeds = pressureFeeds(facts)
	}
	cloud := settings.Cloud
	if cloud == config.CloudAuto {
		cloud = detectCloud(dmiDir)
	}
	log.G(ctx).WithField("cloud", cloud).Info("listening for notices")
	feeds = append(feeds, cloudFeeds(cloud, settings)...)

	all := pressureFeeds(facts)
	for _, other := range []config.Cloud{config.CloudGCP, config.CloudAWS, config.CloudAzure} {
		all = append(all, cloudFeeds(other, settings)...)
	}
	var followers sync.WaitGroup
	for _, known := range all {
		if i := slices.IndexFunc(feeds, func(f feed) bool { return f.name == known.name }); i >= 0 {
			followers.Go(func() { h.poll(ctx, feeds[i]) })
		} else if err := h.publish(ctx, known.name, nil); err != nil {
			log.G(ctx).WithError(err).Error("cannot withdraw a notice")
		}
	}
	followers.Wait()
}

// poll keeps a notice standing through any fault: silence is no withdrawal.
func (h Publisher) poll(ctx context.Context, f feed) {
	logger := log.G(ctx).WithField("source", f.name)
	// The usual answer, the same as the last, costs no I/O.
	var (
		heard                     *event
		posted, unposted, failing bool
		pause                     = retryInterval
	)
	for ctx.Err() == nil {
		// Feeds with one period wake together.
		next := time.Now().Truncate(f.interval).Add(f.interval)
		var err error
		// A feed need not say a thing twice.
		if !unposted {
			var e *event
			if e, err = f.read(ctx); err == nil {
				heard, unposted = e, !posted || !sameEvent(e, heard)
			}
		}
		if unposted {
			err = h.publish(ctx, f.name, heard)
			posted, unposted = err == nil, err != nil
		}
		switch {
		case ctx.Err() != nil:
			return
		case err == nil || errors.Is(err, errUnchanged):
			if failing {
				logger.Info("the source answers again")
			}
			failing, pause = false, retryInterval
		default:
			if !failing {
				logger.WithError(err).Warn("cannot hear from a source of notices; trying on")
			}
			failing, next = true, time.Now().Add(pause)
			if errors.Is(err, errThrottled) {
				pause = min(2*pause, maxRetryInterval)
			}
		}
		// The bound is for a step of the clock.
		clock.Sleep(ctx, min(time.Until(next), maxRetryInterval))
	}
}

func sameEvent(a, b *event) bool { return a == b || a != nil && b != nil && *a == *b }
