package kubelet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"time"

	"k8s.io/client-go/rest"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

const (
	configzTimeout = 500 * time.Millisecond
	maxConfigzSize = 1 << 20
	defaultPort    = 10250
)

var errNoConfigzConfig = errors.New("the response from /configz has no kubelet configuration")

// server describes kubelet's HTTPS server.
type server struct {
	address string
	port    int
	// certFile is the file of kubelet's serving certificate. Kubelet does not use
	// this file if it gets its certificate from the cluster's CA.
	certFile string
}

// queryConfigz returns the running kubelet's effective configuration, from its /configz endpoint.
// The request uses kubelet's credentials, so it succeeds only if RBAC grants them access to nodes/configz.
func queryConfigz(ctx context.Context, k Kubelet) (configuration, error) {
	ctx, cancel := context.WithTimeout(ctx, configzTimeout)
	defer cancel()
	return kubeapi.CallWithContext(ctx, func() (configuration, error) { return getConfigz(ctx, k) })
}

func getConfigz(ctx context.Context, k Kubelet) (configuration, error) {
	client, err := k.httpClient()
	if err != nil {
		return configuration{}, err
	}
	defer client.CloseIdleConnections()

	host := "127.0.0.1"
	if ip := net.ParseIP(k.server.address); ip != nil && !ip.IsUnspecified() {
		host = ip.String()
	}
	address := net.JoinHostPort(host, strconv.Itoa(cmp.Or(k.server.port, defaultPort)))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+"/configz", nil)
	if err != nil {
		return configuration{}, err
	}
	response, err := client.Do(request)
	if err != nil {
		return configuration{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return configuration{}, fmt.Errorf("/configz returned status %d", response.StatusCode)
	}

	var reply struct {
		Kubelet *configuration `json:"kubeletconfig"`
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxConfigzSize)).Decode(&reply); err != nil {
		return configuration{}, errors.Join(errNoConfigzConfig, err)
	}
	if reply.Kubelet == nil {
		return configuration{}, errNoConfigzConfig
	}
	return *reply.Kubelet, nil
}

// httpClient returns a client for kubelet's server. The client verifies the server's certificate before it
// sends credentials, because any pod on the host network can bind kubelet's port while kubelet restarts.
func (k Kubelet) httpClient() (*http.Client, error) {
	cfg := &rest.Config{}
	if k.Kubeconfig != "" {
		var err error
		cfg, err = kubeapi.Config(k.Kubeconfig)
		if err != nil {
			return nil, err
		}
	}

	// Trust both the cluster's CA and kubelet's certificate file, which is usually self-signed.
	clusterCA, _ := os.ReadFile(cfg.CAFile)
	servingCert, _ := os.ReadFile(k.server.certFile)
	cfg.CAData = fmt.Appendf(nil, "%s\n%s\n%s", cfg.CAData, clusterCA, servingCert)
	cfg.CAFile = ""
	cfg.ServerName = k.NodeName
	cfg.Insecure = false
	// Kubelet is on this machine, so never use a proxy.
	cfg.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return rest.HTTPClientFor(cfg)
}
