// Package kubeapi is a small client for the Kubernetes API server. The agent and the gate make only calls
// that kubelet's credentials allow. The Helm chart's installer uses its pod's service account.
package kubeapi

import (
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuguard/gpuguard/internal/version"
)

const (
	requestTimeout = 10 * time.Second
	// The rate limits are kubelet's defaults. Lower limits would delay calls during a drain, which stops all pods at once.
	requestsPerSecond = 50
	requestBurst      = 100
)

// Client calls the API server on behalf of one node.
type Client struct {
	rest   *rest.RESTClient
	config *rest.Config
	node   string
}

// New returns a client that uses the server and the credentials in a kubeconfig file.
func New(kubeconfig, node string) (*Client, error) {
	cfg, err := Config(kubeconfig)
	if err != nil {
		return nil, err
	}
	return newClient(cfg, node)
}

// InCluster returns a client that uses the service account of the pod that it runs in.
// It loads the token and the CA certificate once, so the client reads no files later.
func InCluster(node string) (*Client, error) {
	cfg, err := rest.InClusterConfig()
	if err != nil {
		return nil, err
	}
	if node == "" {
		return nil, errors.New("the node's name is empty")
	}
	if err := rest.LoadTLSFiles(cfg); err != nil {
		return nil, err
	}
	cfg.BearerTokenFile = ""
	cfg.CAFile = ""
	return newClient(cfg, node)
}

// newClient returns a REST client for only the API types that gpuguard uses.
// client-go's generated clientset would link all other types into the binary too.
func newClient(cfg *rest.Config, node string) (*Client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.Pod{}, &corev1.PodList{}, &corev1.Node{}, &corev1.Event{})
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)

	cfg.APIPath = "/api"
	cfg.GroupVersion = &corev1.SchemeGroupVersion
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.UserAgent = "gpuguard/" + version.Version
	cfg.Timeout = requestTimeout
	cfg.QPS = requestsPerSecond
	cfg.Burst = requestBurst
	client, err := rest.RESTClientFor(cfg)
	return &Client{rest: client, config: cfg, node: node}, err
}

// Config returns the server and the credentials in a kubeconfig file.
func Config(kubeconfig string) (*rest.Config, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil)
	raw, err := loader.RawConfig()
	if err != nil {
		return nil, err
	}
	// loader.ClientConfig is not used, because it can fall back to a server that is not in the file.
	return clientcmd.NewDefaultClientConfig(raw, nil).ClientConfig()
}
