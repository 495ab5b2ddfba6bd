package estimate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/opencontainers/go-digest"

	"github.com/gpuguard/gpuguard/internal/clock"
	"github.com/gpuguard/gpuguard/internal/version"
)

const (
	// maxRetryAfter is the longest Retry-After delay that is waited for. With a longer delay, the request fails.
	maxRetryAfter = 2 * time.Second
	// parallelReads limits the range requests that one estimate has open at a time.
	parallelReads = 8
)

// rangeReader reads a range of one blob and passes it to use, which must not keep the data after it returns.
type rangeReader func(ctx context.Context, offset, length int64, use func([]byte)) error

// readSlots limits the concurrent range requests of one estimate. Both channels are semaphores, and a request
// holds a slot in only one of them. See Estimator.sharedReadSlots for the reason and the lock order.
type readSlots struct {
	private chan struct{}
	shared  chan struct{}
}

func newReadSlots(shared chan struct{}) readSlots {
	return readSlots{private: make(chan struct{}, 1), shared: shared}
}

// acquire waits for a free slot, and returns the function that releases it.
func (s readSlots) acquire(ctx context.Context) (release func(), err error) {
	select {
	case s.private <- struct{}{}:
		return func() { <-s.private }, nil
	case s.shared <- struct{}{}:
		return func() { <-s.shared }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// rangeReader returns a reader for ranges of a blob. containerd's fetcher is not suitable for that: if a
// server ignores the Range header, the fetcher downloads everything up to the offset.
func (r *repository) rangeReader(blob digest.Digest, slots readSlots) rangeReader {
	return func(ctx context.Context, offset, length int64, use func([]byte)) (err error) {
		// The use function parses untrusted data. A panic there must not crash the gate, because kubelet depends on it.
		defer func() {
			if recovered := recover(); recovered != nil {
				err = fmt.Errorf("panic: %v", recovered)
			}
		}()

		release, err := slots.acquire(ctx)
		if err != nil {
			return err
		}
		defer release()

		body, err := r.openRange(ctx, blob, offset, length)
		if err != nil {
			return err
		}
		defer body.Close()

		data := make([]byte, length)
		if _, err := io.ReadFull(body, data); err != nil {
			return err
		}
		use(data)
		return nil
	}
}

// openRange requests a range of a blob from each of the repository's hosts in turn, until a host serves it.
func (r *repository) openRange(ctx context.Context, blob digest.Digest, offset, length int64) (io.ReadCloser, error) {
	ctx, err := docker.ContextWithRepositoryScope(ctx, r.spec, false)
	if err != nil {
		return nil, err
	}

	errs := []error{errors.New("no registry host served the requested range of the blob")}
	for _, host := range r.hosts {
		if !host.Capabilities.Has(docker.HostCapabilityPull) {
			continue
		}
		body, err := openRangeAt(ctx, host, r.blobURL(host, blob), offset, length)
		if err == nil {
			return body, nil
		}
		errs = append(errs, fmt.Errorf("%s: %w", host.Host, err))
	}
	return nil, errors.Join(errs...)
}

func (r *repository) blobURL(host docker.RegistryHost, blob digest.Digest) string {
	registry := r.spec.Hostname()
	name := strings.TrimPrefix(r.spec.Locator, registry+"/")
	address := url.URL{
		Scheme: host.Scheme,
		Host:   host.Host,
		Path:   path.Join("/", host.Path, name, "blobs", blob.String()),
	}

	// A mirror needs the ns parameter to know which registry the image is from.
	defaultHost, _ := docker.DefaultHost(registry)
	isMirror := host.Host != registry && host.Host != defaultHost
	if isMirror {
		address.RawQuery = url.Values{"ns": {registry}}.Encode()
	}
	return address.String()
}

// openRangeAt requests a range from one host. It retries once after status 401, and once after status 429.
func openRangeAt(ctx context.Context, host docker.RegistryHost, address string, offset, length int64) (io.ReadCloser, error) {
	// Give both ends, because some registries do not support open ranges or suffix ranges.
	byteRange := fmt.Sprintf("%d-%d", offset, offset+length-1)
	retried := map[int]bool{}
	for {
		response, err := getRange(ctx, host, address, byteRange)
		if err != nil {
			return nil, err
		}
		if bodyStartsAt(response, offset) {
			return response.Body, nil
		}
		_ = response.Body.Close()

		code := response.StatusCode
		switch {
		case code == http.StatusPartialContent:
			err = errors.New("answered a range request with a different range")
		case code == http.StatusUnauthorized && !retried[code]:
			err = host.Authorizer.AddResponses(ctx, []*http.Response{response})
		case code == http.StatusTooManyRequests && !retried[code]:
			err = waitRetryAfter(ctx, response.Header.Get("Retry-After"))
		default:
			err = fmt.Errorf("answered a range request with status %d", code)
		}
		if err != nil {
			return nil, err
		}
		retried[code] = true
	}
}

// bodyStartsAt reports whether the body of a response is blob data that starts at offset.
func bodyStartsAt(response *http.Response, offset int64) bool {
	switch response.StatusCode {
	case http.StatusPartialContent:
		// A server may return a wider range than requested, for example to align it with the blocks of its cache.
		return strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", offset))
	case http.StatusOK:
		// The server ignored the Range header, and is sending the whole blob.
		return offset == 0
	default:
		return false
	}
}

// waitRetryAfter waits for the delay in a Retry-After header. It fails if the delay is invalid or
// longer than maxRetryAfter.
func waitRetryAfter(ctx context.Context, retryAfter string) error {
	seconds, err := strconv.ParseUint(retryAfter, 10, 16)
	delay := time.Duration(seconds) * time.Second
	if err != nil || delay > maxRetryAfter {
		return errors.New("the registry's rate limit was reached")
	}
	if !clock.Sleep(ctx, delay) {
		return ctx.Err()
	}
	return nil
}

func getRange(ctx context.Context, host docker.RegistryHost, address, byteRange string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	if host.Header != nil {
		request.Header = host.Header.Clone()
	}
	request.Header.Set("User-Agent", "gpuguard/"+version.Version)
	request.Header.Set("Range", "bytes="+byteRange)
	if err := host.Authorizer.Authorize(ctx, request); err != nil {
		return nil, err
	}
	return host.Client.Do(request)
}
