package source

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

const (
	awsPollInterval = 500 * time.Millisecond
	// awsMaintenancePollInterval is longer because EC2 announces maintenance days ahead.
	awsMaintenancePollInterval = 5 * time.Second
	awsTimeout                 = 2 * time.Second

	awsTokenTTL = 6 * time.Hour
	// awsTokenRenewMargin is how long before its expiry a token is renewed.
	awsTokenRenewMargin = time.Minute

	// awsTimeLayout is the time format of scheduled events. The other keys use RFC 3339.
	awsTimeLayout = "2 Jan 2006 15:04:05 GMT"
	// maxJSONYear is the last year that a [time.Time] can have when it is encoded as JSON.
	maxJSONYear = 9999
)

func awsFeeds(metadata metadataClient, cfg config.Notices) []feed {
	imds := &imdsClient{metadata: metadata}
	parseMaintenance := func(body string) (*event, error) {
		now := time.Now()
		bootTime := now.Add(-clock.Uptime())
		return parseAWSScheduledEvents(body, bootTime, now)
	}
	parseLifecycleState := func(state string) (*event, error) {
		return scaleInEvent(state, cfg.AWSScaleInTime.Duration), nil
	}
	return []feed{
		{
			name:     "aws-spot",
			interval: awsPollInterval,
			read:     imds.keyReader("spot/instance-action", parseSpotAction),
		},
		{
			name:     "aws-rebalance",
			interval: awsPollInterval,
			read:     imds.keyReader("events/recommendations/rebalance", parseRebalanceRecommendation),
		},
		{
			name:     "aws-maintenance",
			interval: awsMaintenancePollInterval,
			read:     imds.keyReader("events/maintenance/scheduled", parseMaintenance),
		},
		{
			name:     "aws-autoscaling",
			interval: awsPollInterval,
			read:     imds.keyReader("autoscaling/target-lifecycle-state", parseLifecycleState),
		},
	}
}

// imdsClient reads EC2's instance metadata service. It uses only IMDSv2, which
// every instance supports.
type imdsClient struct {
	metadata metadataClient

	// mu guards token and renewAt. It is held across the HTTP request for a new
	// token (at most awsTimeout), so that the feeds share one token. No other
	// gpuguard lock is taken while it is held.
	mu      sync.Mutex
	token   string
	renewAt time.Time
}

// keyReader returns a function that reads a metadata key and parses its value.
// A missing key is not an error: it means that there is no event.
func (c *imdsClient) keyReader(key string, parse func(string) (*event, error)) readFunc {
	return func(ctx context.Context) (*event, error) {
		// A token becomes invalid early when the instance is stopped or
		// hibernated, so try once more with a new token if it is rejected.
		rejectedToken := ""
		for range 2 {
			token, err := c.sessionToken(ctx, rejectedToken)
			if err != nil {
				return nil, err
			}
			resp, err := c.metadata.do(ctx, request{
				method:      http.MethodGet,
				path:        "/latest/meta-data/" + key,
				headerName:  "X-aws-ec2-metadata-token",
				headerValue: token,
				timeout:     awsTimeout,
			})
			switch {
			case errors.Is(err, errUnauthorized):
				rejectedToken = token
			case errors.Is(err, errNotFound):
				return nil, nil
			case err != nil:
				return nil, err
			default:
				return parse(resp.body)
			}
		}
		return nil, errors.New("the metadata service rejected a token that it had just issued")
	}
}

// sessionToken returns the cached token. It first requests a new token if the
// cached token equals rejectedToken or is about to expire.
func (c *imdsClient) sessionToken(ctx context.Context, rejectedToken string) (string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.token != rejectedToken && time.Now().Before(c.renewAt) {
		return c.token, nil
	}

	resp, err := c.metadata.do(ctx, request{
		method:      http.MethodPut,
		path:        "/latest/api/token",
		headerName:  "X-aws-ec2-metadata-token-ttl-seconds",
		headerValue: fmt.Sprint(awsTokenTTL.Seconds()),
		timeout:     awsTimeout,
	})
	if err != nil {
		return "", err
	}
	c.token = resp.body
	c.renewAt = time.Now().Add(awsTokenTTL - awsTokenRenewMargin)
	return c.token, nil
}

func parseSpotAction(body string) (*event, error) {
	var spot struct {
		Action string
		Time   time.Time
	}
	err := json.Unmarshal([]byte(body), &spot)
	// Conversion to UTC can move a time out of the range of years that a notice can store.
	validTime := spot.Time.After(time.Time{}) && spot.Time.UTC().Year() <= maxJSONYear
	if err != nil || !validTime {
		return nil, fmt.Errorf("the spot notice %.200q has no time", body)
	}
	return &event{
		// The ID includes the time, so that a second interruption after a hibernation is a new event.
		id:       spot.Action + " " + spot.Time.Format(time.RFC3339),
		reason:   "EC2 will " + spot.Action + " the spot instance",
		detail:   journal.DetailCloudPreemption,
		deadline: spot.Time.UTC(),
	}, nil
}

func parseRebalanceRecommendation(body string) (*event, error) {
	var recommendation struct{ NoticeTime string }
	if err := json.Unmarshal([]byte(body), &recommendation); err != nil {
		return nil, fmt.Errorf("read the rebalance recommendation: %w", err)
	}
	return &event{
		id:     recommendation.NoticeTime,
		reason: "EC2 says that the spot instance is at a higher risk of interruption",
		detail: journal.DetailCloudPreemption,
	}, nil
}

// parseAWSScheduledEvents returns the earliest pending event, or nil. It accepts
// every event code, because every kind of event can take the instance down. An
// event with an invalid time is an error only if there is no event to return.
func parseAWSScheduledEvents(body string, bootTime, now time.Time) (*event, error) {
	var events []struct {
		Code        string
		Description string
		EventID     string
		NotBefore   string
		State       string
	}
	if err := json.Unmarshal([]byte(body), &events); err != nil {
		return nil, fmt.Errorf("read the scheduled events: %w", err)
	}

	var earliest *event
	var timeErr error
	for _, scheduled := range events {
		if scheduled.State == "completed" || scheduled.State == "canceled" {
			continue
		}
		start, err := time.Parse(awsTimeLayout, scheduled.NotBefore)
		if err != nil {
			timeErr = fmt.Errorf("read the time of a scheduled event: %w", err)
			continue
		}
		// EC2 lists a reboot as active for a while after the reboot has happened.
		alreadyRebooted := strings.HasSuffix(scheduled.Code, "-reboot") && start.Before(bootTime)
		// An expired event would be the earliest, and so would hide the next event.
		expired := now.After(notice.Notice{Deadline: start, Lasting: true}.ExpiresAt())
		if alreadyRebooted || expired {
			continue
		}
		earliest = earlierEvent(earliest, &event{
			id:       scheduled.EventID,
			reason:   "EC2 has scheduled " + scheduled.Code + ": " + scheduled.Description,
			detail:   journal.DetailCloudMaintenance,
			deadline: start,
			lasting:  true,
		})
	}
	if earliest != nil {
		return earliest, nil
	}
	return nil, timeErr
}

// scaleInEvent returns the event for an Auto Scaling target lifecycle state, or
// nil if the instance keeps running in that state.
func scaleInEvent(state string, timeLeft time.Duration) *event {
	switch state {
	case "Terminated", "Warmed:Terminated", "Warmed:Stopped", "Warmed:Hibernated":
		return &event{
			id:       "scale-in",
			reason:   "EC2 Auto Scaling is taking the instance to the state " + state,
			detail:   journal.DetailCloudScaleIn,
			timeLeft: timeLeft,
			lasting:  true,
		}
	default:
		return nil
	}
}
