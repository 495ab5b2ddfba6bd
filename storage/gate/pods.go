package gate

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/poduse"
)

const (
	// The API server, and the walk of pods' files, delay a pull by this much at most.
	apiTimeout  = 2 * time.Second
	walkTimeout = 2 * time.Second
)

// nodePods returns nothing where the API server cannot be asked.
func (a *Admission) nodePods(ctx context.Context, layout *storageLayout, only *workload.Pod) (pods []corev1.Pod, known bool) {
	cluster := a.Cluster(ctx, layout.config)
	if cluster == nil {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	pods, err := cluster.NodePods(ctx, only)
	if err != nil {
		log.G(ctx).WithError(err).Debug("cannot read the node's pods")
	}
	if len(pods) > 0 {
		a.nodeKnown.Store(true)
	}
	return pods, err == nil
}

// systemCriticalPriority is the priority of the class system-cluster-critical. Kubelet admits such pods under disk pressure.
const systemCriticalPriority = 2_000_000_000

// isCritical reports whether the pull is for a system-critical pod. If the API server does not know the pod, a static
// pod in kube-system counts as critical, because it may be the API server itself.
func (a *Admission) isCritical(ctx context.Context, p *pull) bool {
	if p.pod.Name == "" || p.layout == nil {
		return false
	}
	pods, _ := a.nodePods(ctx, p.layout, &p.pod)
	if len(pods) == 0 {
		return !p.fromAPI && p.pod.Namespace == metav1.NamespaceSystem
	}
	priority := pods[0].Spec.Priority
	return priority != nil && *priority >= systemCriticalPriority
}

// runtimeUID is the UID that the runtime knows: a static pod's mirror has one of its own.
func runtimeUID(pod *corev1.Pod) string {
	if uid := pod.Annotations[corev1.MirrorPodAnnotationKey]; uid != "" {
		return uid
	}
	return string(pod.UID)
}

// storageRequests returns each live pod's ephemeral-storage request, as the scheduler counted it.
func storageRequests(pods []corev1.Pod) map[string]int64 {
	requests := map[string]int64{}
	for i := range pods {
		total := resourcehelper.PodRequests(&pods[i], resourcehelper.PodResourcesOptions{})
		if bytes := total.StorageEphemeral().Value(); bytes > 0 && !kubeapi.IsLeaving(&pods[i]) {
			requests[runtimeUID(&pods[i])] = min(bytes, maxRequest)
		}
	}
	return requests
}

// maxRequest keeps a sum of requests from overflowing.
const maxRequest = 1 << 50

// requests returns what the pull's pod, and by a setting the others, have requested and have yet to write.
func (a *Admission) requests(ctx context.Context, p *pull) ledger.Requests {
	all := p.config.Reserve.CountPodRequests
	total := ledger.Requests{Device: p.layout.filesystems.NodeFS, Own: p.request.Own}
	if p.pod.Name == "" && !all {
		return total
	}
	only := &p.pod
	if all {
		only = nil
	}
	pods, known := a.nodePods(ctx, p.layout, only)
	if !known && a.Cluster(ctx, p.config) != nil {
		log.G(ctx).Warn("the API server did not answer: ephemeral-storage requests are not counted")
	}
	requests := storageRequests(pods)
	if !all {
		maps.DeleteFunc(requests, func(uid string, _ int64) bool { return uid != p.pod.UID })
	}
	if len(requests) == 0 {
		return total
	}
	// Only pods with a sandbox count. The others may never start, and are checked when they pull.
	for _, use := range a.podUse(ctx, p.layout, requests, true) {
		if use.Pod.UID == p.pod.UID {
			total.Own = use.Unwritten()
		} else {
			total.Others += use.Unwritten()
		}
	}
	return total
}

// podUse measures the node's pods, or only the started ones that have a request.
func (a *Admission) podUse(ctx context.Context, layout *storageLayout, requests map[string]int64, onlyRequesting bool) []poduse.Usage {
	ctx, cancel := context.WithTimeout(ctx, walkTimeout)
	defer cancel()
	pods, err := containerd.ListPods(ctx, a.Containerd)
	if err != nil {
		log.G(ctx).WithError(err).Warn("cannot list the node's pods")
	}
	if onlyRequesting {
		maps.DeleteFunc(pods, func(uid string, pod containerd.Pod) bool { return requests[uid] == 0 || !pod.Ready })
	}
	uses := poduse.Meter{Store: layout.store, KubeletRoot: layout.nodeConfig.KubeletRoot}.Measure(ctx, slices.Collect(maps.Values(pods)))
	for i := range uses {
		uses[i].Request = requests[uses[i].Pod.UID]
	}
	return uses
}

func (a *Admission) allPodUse(ctx context.Context, layout *storageLayout) []poduse.Usage {
	pods, _ := a.nodePods(ctx, layout, nil)
	return a.podUse(ctx, layout, storageRequests(pods), false)
}

func (a *Admission) fillingPod(ctx context.Context, layout *storageLayout) (poduse.Usage, bool) {
	budgets, err := layout.Budgets()
	if err != nil {
		return poduse.Usage{}, false
	}
	return poduse.Filling(a.allPodUse(ctx, layout), budgets[0].Usage)
}
