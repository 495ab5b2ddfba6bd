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

// server is where kubelet listens.
type server struct {
	address string
	port    int
	// certFile is the file of the one that it serves, unless the cluster signs that.
	certFile string
}

// queryConfigz returns the settings that kubelet runs with. Its own credentials
// may read them only where RBAC grants them nodes/configz.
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
		return configuration{}, fmt.Errorf("/configz answered with status %d", response.StatusCode)
	}
	var reply struct {
		Kubelet *configuration `json:"kubeletconfig"`
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxConfigzSize)).Decode(&reply); err != nil || reply.Kubelet == nil {
		return configuration{}, errors.Join(errors.New("/configz has no settings of kubelet"), err)
	}
	return *reply.Kubelet, nil
}

// httpClient checks kubelet's certificate before it sends credentials: any pod on
// the host's network can take the port while kubelet restarts.
func (k Kubelet) httpClient() (*http.Client, error) {
	cfg := &rest.Config{}
	if k.Kubeconfig != "" {
		var err error
		if cfg, err = kubeapi.Config(k.Kubeconfig); err != nil {
			return nil, err
		}
	}
	cluster, _ := os.ReadFile(cfg.CAFile)
	own, _ := os.ReadFile(k.server.certFile)
	cfg.CAData, cfg.CAFile = fmt.Appendf(nil, "%s\n%s\n%s", cfg.CAData, cluster, own), ""
	cfg.ServerName, cfg.Insecure = k.NodeName, false
	cfg.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return rest.HTTPClientFor(cfg)
}
