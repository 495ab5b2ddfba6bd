// Package kubeapi makes the services' few calls to the API server, all of which
// kubelet's own credentials allow, and those of the chart's installer.
package kubeapi

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuguard/gpuguard/internal/version"
	"github.com/gpuguard/gpuguard/internal/workload"
)

// Client speaks for one node.
type Client struct {
	rest *rest.RESTClient
	node string
}

// New returns a client of the few types that are needed. The generated
// clientset would link all the others into the gate too.
func New(kubeconfig, node string) (*Client, error) {
	cfg, err := Config(kubeconfig)
	if err != nil {
		return nil, err
	}
	return newClient(cfg, node)
}

func newClient(cfg *rest.Config, node string) (*Client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.Pod{}, &corev1.PodList{}, &corev1.Node{}, &corev1.Event{})
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	cfg.APIPath, cfg.GroupVersion = "/api", &corev1.SchemeGroupVersion
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.UserAgent, cfg.Timeout = "gpuguard/"+version.Version, 10*time.Second
	// Kubelet's own defaults: a drain stops every pod at once.
	cfg.QPS, cfg.Burst = 50, 100
	client, err := rest.RESTClientFor(cfg)
	return &Client{rest: client, node: node}, err
}

// Config returns the server and the credentials in a kubeconfig file.
func Config(kubeconfig string) (*rest.Config, error) {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}, nil)
	raw, err := loader.RawConfig()
	if err != nil {
		return nil, err
	}
	// Unlike the loader, this never falls back on another server.
	return clientcmd.NewDefaultClientConfig(raw, nil).ClientConfig()
}

// Pod returns the pod that now has the given name.
func (c *Client) Pod(ctx context.Context, pod workload.Pod) (*corev1.Pod, error) {
	result := &corev1.Pod{}
	return result, c.rest.Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).Do(ctx).Into(result)
}

// Event is what [Client.CreateEvent] shows in "kubectl describe".
type Event struct {
	// Pod is empty for an Event of the Node.
	Pod     workload.Pod
	Time    time.Time
	Warning bool
	Reason  string
	Message string
}

// CreateEvent creates an Event, once however often it is called with the same one.
func (c *Client) CreateEvent(ctx context.Context, e Event) error {
	identity := sha256.Sum256(fmt.Append(nil, cmp.Or(e.Pod.UID, c.node), e.Time.UnixNano(), e.Reason, e.Message))
	event := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("gpuguard-%.12x", identity), Namespace: e.Pod.Namespace},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: e.Pod.Namespace, Name: e.Pod.Name, UID: types.UID(e.Pod.UID)},
		Source:         corev1.EventSource{Component: "gpuguard", Host: c.node},
		Type:           corev1.EventTypeNormal,
		Reason:         e.Reason,
		Message:        e.Message,
		FirstTimestamp: metav1.NewTime(e.Time),
		LastTimestamp:  metav1.NewTime(e.Time),
		Count:          1,
	}
	if e.Pod == (workload.Pod{}) {
		// As kubelet does, and kubectl expects, the name stands for the UID.
		event.Namespace = metav1.NamespaceDefault
		event.InvolvedObject = corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.node, UID: types.UID(c.node)}
	}
	if e.Warning {
		event.Type = corev1.EventTypeWarning
	}
	if err := c.rest.Post().Namespace(event.Namespace).Resource("events").Body(event).Do(ctx).Error(); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

// InCluster returns a client with a pod's service account. It reads no file afterwards.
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
	cfg.BearerTokenFile, cfg.CAFile = "", ""
	return newClient(cfg, node)
}
