package kubeapi

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

// markBackoff retries for longer than it takes to restart an API server that runs on this node.
var markBackoff = wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Steps: 10}

// MarkNode sets a label of the Node to "true", or removes the label if set is false. It also removes
// all taints with the key taintKey. It retries after every error except NotFound.
func (c *Client) MarkNode(ctx context.Context, label string, set bool, taintKey string) error {
	var lastErr error
	_ = wait.ExponentialBackoffWithContext(ctx, markBackoff, func(ctx context.Context) (bool, error) {
		lastErr = c.markNodeOnce(ctx, label, set, taintKey)
		done := lastErr == nil || apierrors.IsNotFound(lastErr)
		return done, nil
	})
	return errors.Join(lastErr, ctx.Err())
}

func (c *Client) markNodeOnce(ctx context.Context, label string, set bool, taintKey string) error {
	current, err := c.readNode(ctx)
	if err != nil {
		return err
	}
	otherTaints := slices.DeleteFunc(current.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taintKey })
	metadata := map[string]any{"labels": trueOrNullPatch(label, set)}
	spec := map[string]any{"taints": otherTaints}
	return c.patchNode(ctx, current, metadata, spec)
}

// trueOrNullPatch returns a JSON merge patch that sets a key to "true", or to null, which removes the key.
func trueOrNullPatch(key string, set bool) map[string]*string {
	if set {
		return map[string]*string{key: new("true")}
	}
	return map[string]*string{key: nil}
}

func (c *Client) readNode(ctx context.Context) (*corev1.Node, error) {
	current := &corev1.Node{}
	return current, c.rest.Get().Resource("nodes").Name(c.node).Do(ctx).Into(current)
}

// patchNode patches the Node's metadata and spec. It fails if the Node has changed since current
// was read, for example because someone else has cordoned or tainted it.
func (c *Client) patchNode(ctx context.Context, current *corev1.Node, metadata, spec map[string]any) error {
	metadata["resourceVersion"] = current.ResourceVersion
	patch, err := json.Marshal(map[string]any{"metadata": metadata, "spec": spec})
	if err != nil {
		return err
	}
	return c.rest.Patch(types.MergePatchType).Resource("nodes").Name(c.node).Body(patch).Do(ctx).Error()
}

// cordonAnnotation marks a Node that gpuguard has cordoned. The mark is on the Node and not in
// a file, so that it is set in the same patch as the cordon, and survives a reboot.
const cordonAnnotation = "gpuguard.io/cordoned"

// SetCordon cordons or uncordons the node, and reports whether it changed the Node.
// It uncordons only a node that gpuguard has cordoned.
func (c *Client) SetCordon(ctx context.Context, cordon bool) (changed bool, err error) {
	// Kubelet and other programs write to the Node too.
	err = retry.RetryOnConflict(retry.DefaultRetry, func() (err error) {
		changed, err = c.setCordonOnce(ctx, cordon)
		return err
	})
	return changed, err
}

func (c *Client) setCordonOnce(ctx context.Context, cordon bool) (bool, error) {
	current, err := c.readNode(ctx)
	if err != nil {
		return false, err
	}
	if cordon && current.Spec.Unschedulable {
		return false, nil
	}
	_, cordonedByGPUGuard := current.Annotations[cordonAnnotation]
	if !cordon && !cordonedByGPUGuard {
		return false, nil
	}

	metadata := map[string]any{"annotations": trueOrNullPatch(cordonAnnotation, cordon)}
	spec := map[string]any{"unschedulable": cordon}
	if err := c.patchNode(ctx, current, metadata, spec); err != nil {
		return false, err
	}
	return true, nil
}

// NodeConditions returns the Node's conditions that are true.
func (c *Client) NodeConditions(ctx context.Context) (conditions []corev1.NodeConditionType, err error) {
	current, err := CallWithContext(ctx, func() (*corev1.Node, error) { return c.readNode(ctx) })
	if err != nil {
		return nil, err
	}
	for _, condition := range current.Status.Conditions {
		if condition.Status == corev1.ConditionTrue {
			conditions = append(conditions, condition.Type)
		}
	}
	return conditions, nil
}
