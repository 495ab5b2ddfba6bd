package source

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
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
	// awsMaintenancePollInterval is for events that are announced days ahead.
	awsMaintenancePollInterval = 5 * time.Second
	awsTimeout                 = 2 * time.Second
	awsTokenTTL                = 6 * time.Hour
	// awsTimeLayout is that of scheduled events alone.
	awsTimeLayout = "2 Jan 2006 15:04:05 GMT"
)

func awsFeeds(service metadataClient, settings config.Notices) []feed {
	imds := &imdsClient{service: service}
	return []feed{
		{"aws-spot", awsPollInterval, imds.keyReader("spot/instance-action", parseSpotAction)},
		{"aws-rebalance", awsPollInterval, imds.keyReader("events/recommendations/rebalance", parseRebalanceRecommendation)},
		{"aws-maintenance", awsMaintenancePollInterval, imds.keyReader("events/maintenance/scheduled", func(body string) (*event, error) {
			now := time.Now()
			return parseAWSScheduledEvents(body, now.Add(-clock.Uptime()), now)
		})},
		{"aws-autoscaling", awsPollInterval, imds.keyReader("autoscaling/target-lifecycle-state", func(state string) (*event, error) {
			return scaleInEvent(state, settings.AWSScaleInTime.Duration), nil
		})},
	}
}

// imdsClient speaks version 2 of EC2's protocol, which every instance serves.
type imdsClient struct {
	service metadataClient

	mu      sync.Mutex
	token   string
	renewAt time.Time
}

// keyReader reads a key that is missing while there is nothing to announce.
func (i *imdsClient) keyReader(path string, parse func(string) (*event, error)) func(context.Context) (*event, error) {
	return func(ctx context.Context) (*event, error) {
		var got response
		refused := ""
		// A token dies early when the instance is stopped or hibernated.
		for range 2 {
			token, err := i.sessionToken(ctx, refused)
			if err != nil {
				return nil, err
			}
			got, err = i.service.do(ctx, request{http.MethodGet, "/latest/meta-data/" + path, "X-aws-ec2-metadata-token", token, awsTimeout})
			switch {
			case errors.Is(err, errUnauthorized):
				refused = token
			case errors.Is(err, errNotFound):
				return nil, nil
			case err != nil:
				return nil, err
			default:
				return parse(got.body)
			}
		}
		return nil, errors.New("the metadata service refuses the token that it has just given")
	}
}

func (i *imdsClient) sessionToken(ctx context.Context, refused string) (string, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.token != refused && time.Now().Before(i.renewAt) {
		return i.token, nil
	}
	got, err := i.service.do(ctx, request{http.MethodPut, "/latest/api/token", "X-aws-ec2-metadata-token-ttl-seconds", fmt.Sprint(awsTokenTTL.Seconds()), awsTimeout})
	if err != nil {
		return "", err
	}
	i.token, i.renewAt = got.body, time.Now().Add(awsTokenTTL-time.Minute)
	return i.token, nil
}

func parseSpotAction(body string) (*event, error) {
	var spot struct {
		Action string
		Time   time.Time
	}
	// A time zone can take a time out of the years that a notice can hold.
	if err := json.Unmarshal([]byte(body), &spot); err != nil || !spot.Time.After(time.Time{}) || spot.Time.UTC().Year() > 9999 {
		return nil, fmt.Errorf("the spot notice %.200q has no time", body)
	}
	return &event{
		// With the time, a notice after a hibernation is a new one.
		id:     spot.Action + " " + spot.Time.Format(time.RFC3339),
		reason: "EC2 will " + spot.Action + " the spot instance", detail: journal.DetailCloudPreemption, deadline: spot.Time.UTC(),
	}, nil
}

func parseRebalanceRecommendation(body string) (*event, error) {
	var advice struct{ NoticeTime string }
	if err := json.Unmarshal([]byte(body), &advice); err != nil {
		return nil, fmt.Errorf("read the rebalance recommendation: %w", err)
	}
	return &event{id: advice.NoticeTime, reason: "EC2 says that the spot instance is at a higher risk of interruption", detail: journal.DetailCloudPreemption}, nil
}

// parseAWSScheduledEvents returns the earliest. Every code can take the instance down.
func parseAWSScheduledEvents(body string, booted, now time.Time) (earliest *event, err error) {
	var scheduled []struct{ Code, Description, EventID, NotBefore, State string }
	if err := json.Unmarshal([]byte(body), &scheduled); err != nil {
		return nil, fmt.Errorf("read the scheduled events: %w", err)
	}
	for _, s := range scheduled {
		if s.State == "completed" || s.State == "canceled" {
			continue
		}
		start, parseErr := time.Parse(awsTimeLayout, s.NotBefore)
		if parseErr != nil {
			err = fmt.Errorf("read the time of a scheduled event: %w", parseErr)
			continue
		}
		// A reboot stays active for a while after it has happened. One that has lapsed would hide the next.
		if strings.HasSuffix(s.Code, "-reboot") && start.Before(booted) || now.After(notice.Notice{Deadline: start, Lasting: true}.ExpiresAt()) {
			continue
		}
		earliest = earlierEvent(earliest, &event{
			id: s.EventID, reason: "EC2 has scheduled " + s.Code + ": " + s.Description, detail: journal.DetailCloudMaintenance, deadline: start, lasting: true,
		})
	}
	if earliest != nil {
		return earliest, nil
	}
	return nil, err
}

func scaleInEvent(state string, left time.Duration) *event {
	if !slices.Contains([]string{"Terminated", "Warmed:Terminated", "Warmed:Stopped", "Warmed:Hibernated"}, state) {
		return nil
	}
	return &event{id: "scale-in", reason: "EC2 Auto Scaling is taking the instance to the state " + state, detail: journal.DetailCloudScaleIn, timeLeft: left, lasting: true}
}
