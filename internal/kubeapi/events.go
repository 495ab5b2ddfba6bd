package kubeapi

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Event is a Kubernetes Event about a pod or the Node, which "kubectl describe" shows.
type Event struct {
	// Pod is empty for an Event about the Node.
	Pod     workload.Pod
	Time    time.Time
	Warning bool
	Reason  string
	Message string
}

// CreateEvent creates an Event. It is idempotent: the Event's name is a hash of its content,
// so a second call with the same Event creates nothing and succeeds.
func (c *Client) CreateEvent(ctx context.Context, e Event) error {
	hash := sha256.Sum256(fmt.Append(nil, cmp.Or(e.Pod.UID, c.node), e.Time.UnixNano(), e.Reason, e.Message))
	event := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("gpuguard-%.12x", hash), Namespace: e.Pod.Namespace},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1",
			Kind:       "Pod",
			Namespace:  e.Pod.Namespace,
			Name:       e.Pod.Name,
			UID:        types.UID(e.Pod.UID),
		},
		Source:         corev1.EventSource{Component: "gpuguard", Host: c.node},
		Type:           corev1.EventTypeNormal,
		Reason:         e.Reason,
		Message:        e.Message,
		FirstTimestamp: metav1.NewTime(e.Time),
		LastTimestamp:  metav1.NewTime(e.Time),
		Count:          1,
	}
	if e.Pod == (workload.Pod{}) {
		event.Namespace = metav1.NamespaceDefault
		// Kubelet uses the node's name as the UID in its Events, and kubectl expects that.
		event.InvolvedObject = corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.node, UID: types.UID(c.node)}
	}
	if e.Warning {
		event.Type = corev1.EventTypeWarning
	}

	err := c.rest.Post().Namespace(event.Namespace).Resource("events").Body(event).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}
