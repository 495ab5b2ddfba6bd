package kubelet

import (
	"errors"
	"sync"

	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

// ErrNoKubeconfig means that kubelet's credentials have not been found.
var ErrNoKubeconfig = errors.New("kubelet's kubeconfig is not known; set kubelet.kubeconfig")

// APIClientCache keeps an API server client that uses kubelet's credentials.
// The zero value is ready to use.
type APIClientCache struct {
	// mu guards client and key. No other lock is taken while it is held.
	// Get holds it while it reads the kubeconfig and the certificate files for a new client.
	mu     sync.Mutex
	client *kubeapi.Client
	key    clientKey
}

// clientKey identifies the kubelet that a client was made for.
type clientKey struct {
	kubeconfig, nodeName string
	// process changes when kubelet restarts. Kubelet may have new credentials after a restart.
	process string
}

// Get returns the client for the given kubelet. It makes the client on first use, because
// kubelet may start after gpuguard's services, and may write its kubeconfig later still.
func (c *APIClientCache) Get(k Kubelet) (*kubeapi.Client, error) {
	if k.Kubeconfig == "" {
		return nil, ErrNoKubeconfig
	}
	key := clientKey{kubeconfig: k.Kubeconfig, nodeName: k.NodeName, process: k.Process}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.client != nil && c.key == key {
		return c.client, nil
	}
	client, err := kubeapi.New(k.Kubeconfig, k.NodeName)
	if err != nil {
		return nil, err
	}
	c.client = client
	c.key = key
	return client, nil
}
