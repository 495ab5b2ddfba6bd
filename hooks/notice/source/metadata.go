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
	// defaultEndpoint is the link-local address at which all three clouds serve their metadata.
	defaultEndpoint = "http://169.254.169.254"
	maxResponseSize = 1 << 20
	dialTimeout     = 2 * time.Second
	// maxIdleConns allows one connection for each feed of the cloud with the most feeds.
	maxIdleConns = 4
)

var (
	errThrottled    = errors.New("too many requests")
	errNotFound     = errors.New("not found")
	errUnauthorized = errors.New("unauthorized")
)

// metadataClient sends requests to a cloud's metadata service.
type metadataClient struct {
	baseURL string
	// transport is used directly because, unlike an [http.Client], it does not
	// follow redirects. It also ignores the proxy environment variables.
	transport *http.Transport
}

func newMetadataClient(endpoint string) metadataClient {
	return metadataClient{
		baseURL: strings.TrimSuffix(cmp.Or(endpoint, defaultEndpoint), "/"),
		transport: &http.Transport{
			DialContext:         (&net.Dialer{Timeout: dialTimeout}).DialContext,
			MaxIdleConnsPerHost: maxIdleConns,
			IdleConnTimeout:     time.Minute,
		},
	}
}

// request is a request to a metadata service. Each cloud requires one header.
type request struct {
	method      string
	path        string
	body        string
	headerName  string
	headerValue string
	timeout     time.Duration
}

type response struct {
	// body has no leading or trailing white space.
	body string
	etag string
}

// do sends a request. It returns an error for any status other than 200.
func (c metadataClient) do(ctx context.Context, r request) (response, error) {
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, r.method, c.baseURL+r.path, strings.NewReader(r.body))
	if err != nil {
		return response{}, err
	}
	req.Header.Set(r.headerName, r.headerValue)
	wrap := func(err error) error {
		return fmt.Errorf("%s %s%s: %w", r.method, c.baseURL, req.URL.Path, err)
	}

	resp, err := c.transport.RoundTrip(req)
	if err != nil {
		return response{}, wrap(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(http.MaxBytesReader(nil, resp.Body, maxResponseSize))
	if err != nil {
		return response{}, wrap(err)
	}
	if resp.StatusCode != http.StatusOK {
		return response{}, wrap(statusError(resp.StatusCode))
	}
	return response{body: strings.TrimSpace(string(body)), etag: resp.Header.Get("ETag")}, nil
}

// statusError returns the error for an HTTP status other than 200.
func statusError(status int) error {
	switch status {
	case http.StatusTooManyRequests:
		return errThrottled
	case http.StatusNotFound:
		return errNotFound
	case http.StatusUnauthorized:
		return errUnauthorized
	default:
		return fmt.Errorf("status %d", status)
	}
}
