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
	// maxRetryAfter is the longest pause that a registry can ask for and get.
	maxRetryAfter = 2 * time.Second
	// parallelReads bounds the requests that one estimate has open.
	parallelReads = 8
)

// spareReads are shared by all estimates, beyond the one that each has of its
// own. That bounds their memory, and no slow registry can hold up another.
var spareReads = make(chan struct{}, parallelReads-1)

// ranges returns a reader for each blob. containerd's fetcher will not do: where
// a server ignores Range, it downloads everything up to the offset.
func (r *repository) ranges() func(digest.Digest) rangeReader {
	own := make(chan struct{}, 1)
	return func(blob digest.Digest) rangeReader {
		return func(ctx context.Context, offset, length int64, use func([]byte)) (err error) {
			// This goroutine parses a stranger's bytes, and kubelet depends on the process.
			defer func() {
				if fault := recover(); fault != nil {
					err = fmt.Errorf("panic: %v", fault)
				}
			}()
			select {
			case own <- struct{}{}:
				defer func() { <-own }()
			case spareReads <- struct{}{}:
				defer func() { <-spareReads }()
			case <-ctx.Done():
				return ctx.Err()
			}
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
}

func (r *repository) openRange(ctx context.Context, blob digest.Digest, offset, length int64) (io.ReadCloser, error) {
	ctx, err := docker.ContextWithRepositoryScope(ctx, r.spec, false)
	if err != nil {
		return nil, err
	}
	faults := []error{errors.New("no host serves a part of the blob")}
	for _, host := range r.hosts {
		if !host.Capabilities.Has(docker.HostCapabilityPull) {
			continue
		}
		body, err := openRangeAt(ctx, host, r.blobURL(host, blob), offset, length)
		if err == nil {
			return body, nil
		}
		faults = append(faults, fmt.Errorf("%s: %w", host.Host, err))
	}
	return nil, errors.Join(faults...)
}

func (r *repository) blobURL(host docker.RegistryHost, blob digest.Digest) string {
	registry := r.spec.Hostname()
	name := strings.TrimPrefix(r.spec.Locator, registry+"/")
	address := url.URL{Scheme: host.Scheme, Host: host.Host, Path: path.Join("/", host.Path, name, "blobs", blob.String())}
	// This tells a mirror whose image it is.
	if own, _ := docker.DefaultHost(registry); host.Host != registry && host.Host != own {
		address.RawQuery = url.Values{"ns": {registry}}.Encode()
	}
	return address.String()
}

func openRangeAt(ctx context.Context, host docker.RegistryHost, address string, offset, length int64) (io.ReadCloser, error) {
	// Not every registry takes an open or a suffix range.
	span := fmt.Sprintf("%d-%d", offset, offset+length-1)
	for tried := map[int]bool{}; ; {
		response, err := get(ctx, host, address, span)
		if err != nil {
			return nil, err
		}
		code := response.StatusCode
		// The whole blob begins as its first part does.
		if code == http.StatusPartialContent && beginsAt(response, offset) || code == http.StatusOK && offset == 0 {
			return response.Body, nil
		}
		_ = response.Body.Close()
		switch {
		case code == http.StatusPartialContent:
			err = errors.New("answered a ranged request with another range")
		case code == http.StatusUnauthorized && !tried[code]:
			err = host.Authorizer.AddResponses(ctx, []*http.Response{response})
		case code == http.StatusTooManyRequests && !tried[code]:
			err = waitRetryAfter(ctx, response.Header.Get("Retry-After"))
		default:
			err = fmt.Errorf("answered a ranged request with status %d", code)
		}
		if tried[code] = true; err != nil {
			return nil, err
		}
	}
}

// beginsAt is needed since a server may widen a range, as to the blocks that it caches.
func beginsAt(response *http.Response, offset int64) bool {
	return strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", offset))
}

func waitRetryAfter(ctx context.Context, retryAfter string) error {
	seconds, err := strconv.ParseUint(retryAfter, 10, 16)
	wait := time.Duration(seconds) * time.Second
	if err != nil || wait > maxRetryAfter {
		return errors.New("limits the rate of requests")
	}
	if !clock.Sleep(ctx, wait) {
		return ctx.Err()
	}
	return nil
}

func get(ctx context.Context, host docker.RegistryHost, address, span string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	if host.Header != nil {
		request.Header = host.Header.Clone()
	}
	request.Header.Set("User-Agent", "gpuguard/"+version.Version)
	request.Header.Set("Range", "bytes="+span)
	if err := host.Authorizer.Authorize(ctx, request); err != nil {
		return nil, err
	}
	return host.Client.Do(request)
}
