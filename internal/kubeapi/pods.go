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

// NodePods lists the pods that are bound to the node, or only the one with the
// name of only. Unlike a read of one pod, which the Node authorizer forbids
// both before it has heard of the pod and after, an empty list means that it is gone.
func (c *Client) NodePods(ctx context.Context, only *workload.Pod) ([]corev1.Pod, error) {
	request, selector := c.rest.Get().Resource("pods"), fields.Set{"spec.nodeName": c.node}
	if only != nil {
		request, selector["metadata.name"] = request.Namespace(only.Namespace), only.Name
	} else {
		// The API server's cache answers this without reading every pod of the cluster.
		request = request.Param("resourceVersion", "0")
	}
	return CallWithContext(ctx, func() ([]corev1.Pod, error) {
		list := &corev1.PodList{}
		err := request.Param("fieldSelector", selector.String()).Do(ctx).Into(list)
		return list.Items, err
	})
}

// Evict has the API server delete a pod, and mark it as disrupted.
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
		SetHeader("Content-Type", "application/json").Body(eviction).Do(ctx).Error()
}

// DisruptionReason is that of the condition which [Client.MarkDisrupted] sets.
const DisruptionReason = "InterruptedByNodeNotice"

// IsKubernetesDisruption reports whether a condition is a DisruptionTarget that gpuguard did not set.
func IsKubernetesDisruption(condition corev1.PodCondition) bool {
	return condition.Type == corev1.DisruptionTarget && condition.Status == corev1.ConditionTrue && condition.Reason != DisruptionReason
}

// MarkDisrupted sets DisruptionTarget on a pod, unless Kubernetes has done so for a reason of its own.
func (c *Client) MarkDisrupted(ctx context.Context, pod workload.Pod, message string) error {
	current, err := c.Pod(ctx, pod)
	if err != nil || string(current.UID) != pod.UID {
		return err
	}
	if slices.ContainsFunc(current.Status.Conditions, IsKubernetesDisruption) {
		return nil
	}
	patch, err := json.Marshal(map[string]any{
		// The UID makes the patch fail on a successor of the same name.
		"metadata": map[string]string{"uid": pod.UID},
		"status": map[string][]corev1.PodCondition{"conditions": {{
			Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: DisruptionReason, Message: message, LastTransitionTime: metav1.Now(),
		}}},
	})
	if err != nil {
		return err
	}
	return c.rest.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").Body(patch).Do(ctx).Error()
}
