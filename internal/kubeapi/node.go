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
)

// markBackoff outlasts the restart of an API server that runs on this node.
var markBackoff = wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Steps: 10}

// MarkNode sets a label to "true" or removes it, and removes the taints with a key.
func (c *Client) MarkNode(ctx context.Context, label string, set bool, taint string) (err error) {
	_ = wait.ExponentialBackoffWithContext(ctx, markBackoff, func(ctx context.Context) (bool, error) {
		err = c.markNodeOnce(ctx, label, set, taint)
		return err == nil || apierrors.IsNotFound(err), nil
	})
	return errors.Join(err, ctx.Err())
}

func (c *Client) markNodeOnce(ctx context.Context, label string, set bool, taint string) error {
	current, err := c.readNode(ctx)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(current.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taint })
	return c.patchNode(ctx, current, map[string]any{"labels": trueOrNullPatch(label, set)}, map[string]any{"taints": others})
}

// trueOrNullPatch is the patch that sets a key to "true", or removes it with a null.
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

// patchNode fails if the Node has changed since it was read, as by another's cordon or taint.
func (c *Client) patchNode(ctx context.Context, read *corev1.Node, metadata, spec map[string]any) error {
	metadata["resourceVersion"] = read.ResourceVersion
	patch, err := json.Marshal(map[string]any{"metadata": metadata, "spec": spec})
	if err != nil {
		return err
	}
	return c.rest.Patch(types.MergePatchType).Resource("nodes").Name(c.node).Body(patch).Do(ctx).Error()
}

// cordonAnnotation is on a node that gpuguard cordoned. It is kept there and not on
// disk so that it is set together with the cordon, and outlasts a reboot.
const cordonAnnotation = "gpuguard.io/cordoned"

// SetCordon cordons the node, or lifts a cordon that it set itself. It reports
// whether it changed anything.
func (c *Client) SetCordon(ctx context.Context, cordon bool) (bool, error) {
	current, err := c.readNode(ctx)
	if err != nil {
		return false, err
	}
	_, ours := current.Annotations[cordonAnnotation]
	if cordon && current.Spec.Unschedulable || !cordon && !ours {
		return false, nil
	}
	err = c.patchNode(ctx, current, map[string]any{"annotations": trueOrNullPatch(cordonAnnotation, cordon)}, map[string]any{"unschedulable": cordon})
	return err == nil, err
}
