package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

const (
	// defaultEndpoint is where all three clouds serve their metadata.
	defaultEndpoint = "http://169.254.169.254"
	maxReplySize    = 1 << 20
	dialTimeout     = 2 * time.Second
	// idleConnections is one for each feed of a cloud.
	idleConnections = 4
)

var (
	errThrottled    = errors.New("too many requests")
	errNotFound     = errors.New("not found")
	errUnauthorized = errors.New("unauthorized")

	statusErrors = map[int]error{http.StatusTooManyRequests: errThrottled, http.StatusNotFound: errNotFound, http.StatusUnauthorized: errUnauthorized}
)

// metadataClient is a cloud's metadata service.
type metadataClient struct {
	baseURL string
	// transport, unlike a client, follows no redirect. It heeds no proxy variable either.
	transport *http.Transport
}

func newMetadataClient(endpoint string) metadataClient {
	return metadataClient{
		baseURL: strings.TrimSuffix(cmp.Or(endpoint, defaultEndpoint), "/"),
		transport: &http.Transport{
			DialContext:         (&net.Dialer{Timeout: dialTimeout}).DialContext,
			MaxIdleConnsPerHost: idleConnections,
			IdleConnTimeout:     time.Minute,
		},
	}
}

type request struct {
	method, path            string
	headerName, headerValue string
	timeout                 time.Duration
}

type response struct{ body, etag string }

// do returns an error for any status but 200.
func (m metadataClient) do(ctx context.Context, r request) (response, error) {
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	outgoing, err := http.NewRequestWithContext(ctx, r.method, m.baseURL+r.path, nil)
	if err != nil {
		return response{}, err
	}
	outgoing.Header.Set(r.headerName, r.headerValue)
	named := func(err error) error { return fmt.Errorf("%s %s%s: %w", r.method, m.baseURL, outgoing.URL.Path, err) }
	httpResponse, err := m.transport.RoundTrip(outgoing)
	if err != nil {
		return response{}, named(err)
	}
	defer httpResponse.Body.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, httpResponse.Body, maxReplySize))
	if err != nil {
		return response{}, named(err)
	}
	if httpResponse.StatusCode != http.StatusOK {
		return response{}, named(cmp.Or(statusErrors[httpResponse.StatusCode], fmt.Errorf("status %d", httpResponse.StatusCode)))
	}
	return response{body: strings.TrimSpace(string(body)), etag: httpResponse.Header.Get("ETag")}, nil
}
