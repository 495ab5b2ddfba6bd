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
)

const (
	// retryInterval is the wait after a failed poll. It doubles, up to
	// maxRetryInterval, only when the service throttles the requests.
	retryInterval    = time.Second
	maxRetryInterval = 8 * time.Second
)

// errUnchanged is returned by a feed to leave its notice as it is. It is not a failure.
var errUnchanged = errors.New("unchanged")

// feed is a source of notices that is polled, such as one key of a metadata service.
type feed struct {
	// name is the Source of the feed's notice.
	name     string
	interval time.Duration
	read     readFunc
	// approve tells the cloud that the event with the given ID can start. Only a feed with approvable events has it.
	approve func(ctx context.Context, id string) error
}

// readFunc returns a feed's current event, or nil if the feed has no event.
type readFunc func(context.Context) (*event, error)

// Watch polls the cloud's metadata service and the node's free disk space and
// memory until ctx is done. At the start, it withdraws the notices of the feeds
// that cfg does not enable.
func (p Publisher) Watch(ctx context.Context, cfg config.Notices, node Node) {
	var enabled []feed
	if cfg.Pressure {
		enabled = pressureFeeds(node)
	}
	cloud := cfg.Cloud
	if cloud == config.CloudAuto {
		cloud = detectCloud(dmiDir)
	}
	log.G(ctx).WithField("cloud", cloud).Info("listening for notices")
	enabled = append(enabled, cloudFeeds(cloud, cfg)...)

	var pollers sync.WaitGroup
	for _, known := range allFeeds(cfg, node) {
		i := slices.IndexFunc(enabled, func(f feed) bool { return f.name == known.name })
		if i >= 0 {
			pollers.Go(func() { p.poll(ctx, enabled[i]) })
			continue
		}
		if err := p.publish(ctx, known.name, nil); err != nil {
			log.G(ctx).WithError(err).Error("cannot withdraw a notice")
		}
	}
	pollers.Wait()
}

// allFeeds returns every feed, enabled or not. Creating a feed sends no request.
func allFeeds(cfg config.Notices, node Node) []feed {
	feeds := pressureFeeds(node)
	for _, cloud := range []config.Cloud{config.CloudGCP, config.CloudAWS, config.CloudAzure} {
		feeds = append(feeds, cloudFeeds(cloud, cfg)...)
	}
	return feeds
}

// poll reads a feed and publishes its events until ctx is done. An error never
// withdraws the feed's notice: a failed read does not mean that the event is over.
func (p Publisher) poll(ctx context.Context, f feed) {
	logger := log.G(ctx).WithField("source", f.name)
	var state pollState
	approver := &approver{publisher: p, feed: f}
	defer approver.stop()
	failing := false
	backoff := retryInterval
	for ctx.Err() == nil {
		// Align the time, so that feeds with the same interval wake up together.
		next := time.Now().Truncate(f.interval).Add(f.interval)
		err := p.pollOnce(ctx, f, &state)
		if state.published {
			approver.observe(ctx, state.latest)
		}
		switch {
		case ctx.Err() != nil:
			return
		case err == nil || errors.Is(err, errUnchanged):
			if failing {
				logger.Info("polling the notice source works again")
			}
			failing = false
			backoff = retryInterval
		default:
			if !failing {
				logger.WithError(err).Warn("cannot poll the notice source; retrying")
			}
			failing = true
			next = time.Now().Add(backoff)
			if errors.Is(err, errThrottled) {
				backoff = min(2*backoff, maxRetryInterval)
			}
		}
		// Limit the sleep in case the system clock has been set back.
		clock.Sleep(ctx, min(time.Until(next), maxRetryInterval))
	}
}

// pollState is what is remembered about a feed from one poll to the next.
type pollState struct {
	// latest is the result of the last successful read.
	latest *event
	// published is true if latest has been written to the store.
	published bool
	// publishFailed is true if writing latest to the store has failed and must be retried.
	publishFailed bool
}

// pollOnce reads the feed and publishes the result if it has changed. The usual
// case, an unchanged result, does not touch the store.
//
// If the previous call could not publish its result, pollOnce retries that
// instead of reading, because a feed may report an event only once.
func (p Publisher) pollOnce(ctx context.Context, f feed, state *pollState) error {
	if !state.publishFailed {
		e, err := f.read(ctx)
		if err != nil {
			return err
		}
		upToDate := state.published && sameEvent(e, state.latest)
		state.latest = e
		if upToDate {
			return nil
		}
	}

	err := p.publish(ctx, f.name, state.latest)
	state.published = err == nil
	state.publishFailed = err != nil
	return err
}
