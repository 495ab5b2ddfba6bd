package kubeapi

import (
	"context"
	"net/http"
	"time"

	"github.com/containerd/log"
	"k8s.io/client-go/rest"

	"github.com/gpuguard/gpuguard/internal/clock"
)

const (
	// credentialCheckInterval is how soon after a token's expiry the credential plugin runs again.
	credentialCheckInterval = time.Second
	// credentialIdleInterval applies if there is no plugin, or if the plugin fails.
	credentialIdleInterval = 10 * time.Second
)

// KeepCredentialsFresh runs the kubeconfig's exec credential plugin whenever its token has expired, until ctx ends.
// Otherwise client-go would run the plugin during the next request. That takes seconds on EKS, where a token lasts
// 14 minutes, and the next request is usually about a pod that is being stopped.
func KeepCredentialsFresh(ctx context.Context, client func() (*Client, error)) {
	for {
		interval := credentialIdleInterval
		if current, err := client(); err == nil && current.config.ExecProvider != nil {
			if err := current.renewCredentials(ctx); err != nil {
				log.G(ctx).WithError(err).Debug("the credential plugin failed")
			} else {
				interval = credentialCheckInterval
			}
		}
		if !clock.Sleep(ctx, interval) {
			return
		}
	}
}

// renewCredentials authenticates a request that is never sent. client-go shares one token among
// all transports with the same plugin, and runs the plugin only if that token has expired.
func (c *Client) renewCredentials(ctx context.Context) error {
	transport, err := rest.HTTPWrappersForConfig(c.config, discardTransport{})
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// discardTransport answers every request without sending it.
type discardTransport struct{}

func (discardTransport) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}
