package cloud

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"
)

// The keys that a test can set on the [AWS] server.
const (
	AWSSpot        = "spot/instance-action"
	AWSRebalance   = "events/recommendations/rebalance"
	AWSScheduled   = "events/maintenance/scheduled"
	AWSAutoscaling = "autoscaling/target-lifecycle-state"
	// AWSToken holds the only valid session token. Setting a new value makes the client's token expire.
	AWSToken = "token"
)

// awsMaxTokenTTL is the longest lifetime, in seconds, that a client may request for a session token.
const awsMaxTokenTTL = 21600

// AWS starts a simulated EC2 instance metadata service that accepts only IMDSv2 requests.
func AWS(tb testing.TB) *Server {
	tb.Helper()
	s := &Server{}
	s.start(tb, map[string]string{AWSToken: rand.Text(), AWSScheduled: "[]"}, s.serveAWS)
	return s
}

func (s *Server) serveAWS(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/latest/api/token" {
		ttl, _ := strconv.Atoi(r.Header.Get("X-aws-ec2-metadata-token-ttl-seconds"))
		if r.Method != http.MethodPut || ttl < 1 || ttl > awsMaxTokenTTL {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		s.write(w, AWSToken)
		return
	}

	token, _, _ := s.get(AWSToken)
	if r.Header.Get("X-aws-ec2-metadata-token") != token {
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	s.write(w, strings.TrimPrefix(r.URL.Path, "/latest/meta-data/"))
}

// SpotAction returns a value for [AWSSpot] that announces a termination at the given time.
func SpotAction(at time.Time) string {
	return fmt.Sprintf(`{"action": "terminate", "time": %q}`, at.UTC().Format(time.RFC3339))
}
