package gate

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
)

// evictForReschedule evicts a refused pod, so that its controller makes another for the
// scheduler to place, and this one's GPUs are free.
func (a *Admission) evictForReschedule(ctx context.Context, p *pull, refusal error) {
	limit := p.config.Reserve.RescheduleAttempts
	if limit == 0 || !p.fromAPI {
		return
	}
	cluster := a.Cluster(ctx, p.config)
	// Kubelet tries each of a pod's credentials in turn, and the pod counts once.
	a.evictMu.Lock()
	defer a.evictMu.Unlock()
	pods, _ := a.nodePods(ctx, p.layout, &p.pod)
	if cluster == nil || len(pods) != 1 || string(pods[0].UID) != p.pod.UID {
		return
	}
	controller, replaced := replacedBy(&pods[0])
	if !replaced {
		return
	}
	count, allowed := a.History.CountEviction(string(controller.UID), limit, time.Now())
	if !allowed {
		log.G(ctx).Infof("not evicting the pod: %s %q has reached its limit of %d evictions", controller.Kind, controller.Name, limit)
		return
	}
	if err := cluster.Evict(ctx, p.pod); err != nil {
		log.G(ctx).WithError(err).Warn("cannot evict the pod for rescheduling")
		return
	}
	a.report(ctx, p, journal.Entry{
		Kind: journal.KindEvictedForReschedule, Cause: journal.CauseImageTooLarge,
		Message: fmt.Sprintf("evicted the pod for %s %q to make another (%d of %d): %v", controller.Kind, controller.Name, count, limit, refusal),
	})
}

// replacedBy returns the controller that would make the pod again, perhaps on
// another node. A pod that has started anything has work to lose.
func replacedBy(pod *corev1.Pod) (*metav1.OwnerReference, bool) {
	controller := metav1.GetControllerOf(pod)
	started := slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(s corev1.ContainerStatus) bool { return s.ContainerID != "" })
	return controller, controller != nil && controller.Kind != "DaemonSet" && controller.Kind != "Node" &&
		pod.Status.Phase == corev1.PodPending && !started && !kubeapi.IsLeaving(pod)
}
