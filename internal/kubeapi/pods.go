package kubeapi

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuguard/gpuguard/internal/workload"
)

// Pod gets a pod by its namespace and name. If the pod was recreated, the result has a different UID.
func (c *Client) Pod(ctx context.Context, pod workload.Pod) (*corev1.Pod, error) {
	result := &corev1.Pod{}
	err := c.rest.Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).Do(ctx).Into(result)
	return result, err
}

// NodePods lists the pods that are bound to the node. If only is not nil, it lists just the pod with that
// namespace and name, and an empty list means that the pod is gone. [Client.Pod] cannot show that: the Node
// authorizer returns Forbidden both for a deleted pod and for a new pod that the authorizer has not seen yet.
func (c *Client) NodePods(ctx context.Context, only *workload.Pod) ([]corev1.Pod, error) {
	request := c.rest.Get().Resource("pods")
	selector := fields.Set{"spec.nodeName": c.node}
	if only != nil {
		request = request.Namespace(only.Namespace)
		selector["metadata.name"] = only.Name
	} else {
		// This lets the API server respond from its cache, without reading every pod of the cluster.
		request = request.Param("resourceVersion", "0")
	}
	return CallWithContext(ctx, func() ([]corev1.Pod, error) {
		list := &corev1.PodList{}
		err := request.Param("fieldSelector", selector.String()).Do(ctx).Into(list)
		return list.Items, err
	})
}

// HasEnded reports whether a pod has succeeded or failed.
func HasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// IsLeaving reports whether a pod has ended or is being deleted.
func IsLeaving(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil || HasEnded(pod) }

// Evict evicts a pod through the Eviction API. The API server marks the pod as disrupted and deletes it.
// If a disruption budget does not allow that, Evict returns TooManyRequests at once.
func (c *Client) Evict(ctx context.Context, pod workload.Pod) error {
	eviction, err := json.Marshal(map[string]any{
		"apiVersion":    "policy/v1",
		"kind":          "Eviction",
		"metadata":      metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		"deleteOptions": metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: new(types.UID(pod.UID))}},
	})
	if err != nil {
		return err
	}
	return c.rest.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		SetHeader("Content-Type", "application/json").Body(eviction).MaxRetries(0).Do(ctx).Error()
}

// DisruptionReason is the reason in the DisruptionTarget condition that [Client.MarkDisrupted] sets.
const DisruptionReason = "InterruptedByNodeNotice"

// IsKubernetesDisruption reports whether a condition is a DisruptionTarget that gpuguard did not set.
func IsKubernetesDisruption(condition corev1.PodCondition) bool {
	return condition.Type == corev1.DisruptionTarget &&
		condition.Status == corev1.ConditionTrue &&
		condition.Reason != DisruptionReason
}

// MarkDisrupted sets the DisruptionTarget condition on a pod, unless Kubernetes has already set it.
func (c *Client) MarkDisrupted(ctx context.Context, pod workload.Pod, message string) error {
	current, err := c.Pod(ctx, pod)
	if err != nil {
		return err
	}
	if string(current.UID) != pod.UID {
		// The pod has been replaced by a new pod with the same name.
		return nil
	}
	if slices.ContainsFunc(current.Status.Conditions, IsKubernetesDisruption) {
		return nil
	}

	condition := corev1.PodCondition{
		Type:               corev1.DisruptionTarget,
		Status:             corev1.ConditionTrue,
		Reason:             DisruptionReason,
		Message:            message,
		LastTransitionTime: metav1.Now(),
	}
	patch, err := json.Marshal(map[string]any{
		// The UID makes the patch fail if the pod has been replaced since it was read.
		"metadata": map[string]string{"uid": pod.UID},
		"status":   map[string][]corev1.PodCondition{"conditions": {condition}},
	})
	if err != nil {
		return err
	}
	return c.rest.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("status").Body(patch).Do(ctx).Error()
}
