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
	// certificate is the file of the one that it serves, unless the cluster signs that.
	certificate string
}

// askConfigz returns the settings that kubelet runs with. Its own credentials
// may read them only where RBAC grants them nodes/configz.
func askConfigz(ctx context.Context, k Kubelet) (settings, error) {
	ctx, cancel := context.WithTimeout(ctx, configzTimeout)
	defer cancel()
	return kubeapi.CallWithContext(ctx, func() (settings, error) { return getConfigz(ctx, k) })
}

func getConfigz(ctx context.Context, k Kubelet) (settings, error) {
	client, err := k.client()
	if err != nil {
		return settings{}, err
	}
	defer client.CloseIdleConnections()
	host := "127.0.0.1"
	if ip := net.ParseIP(k.server.address); ip != nil && !ip.IsUnspecified() {
		host = ip.String()
	}
	address := net.JoinHostPort(host, strconv.Itoa(cmp.Or(k.server.port, defaultPort)))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+address+"/configz", nil)
	if err != nil {
		return settings{}, err
	}
	response, err := client.Do(request)
	if err != nil {
		return settings{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return settings{}, fmt.Errorf("/configz answered with status %d", response.StatusCode)
	}
	var reply struct {
		Kubelet *settings `json:"kubeletconfig"`
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxConfigzSize)).Decode(&reply); err != nil || reply.Kubelet == nil {
		return settings{}, errors.Join(errors.New("/configz has no settings of kubelet"), err)
	}
	return *reply.Kubelet, nil
}

// client checks kubelet's certificate before it sends credentials: any pod on
// the host's network can take the port while kubelet restarts.
func (k Kubelet) client() (*http.Client, error) {
	cfg := &rest.Config{}
	if k.Kubeconfig != "" {
		var err error
		if cfg, err = kubeapi.Config(k.Kubeconfig); err != nil {
			return nil, err
		}
	}
	cluster, _ := os.ReadFile(cfg.CAFile)
	own, _ := os.ReadFile(k.server.certificate)
	cfg.CAData, cfg.CAFile = fmt.Appendf(nil, "%s\n%s\n%s", cfg.CAData, cluster, own), ""
	cfg.ServerName, cfg.Insecure = k.NodeName, false
	cfg.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return rest.HTTPClientFor(cfg)
}
