package gate

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containerd/log"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/kubeapi"
	"github.com/gpuguard/gpuguard/internal/workload"
	"github.com/gpuguard/gpuguard/storage/imagestore"
	"github.com/gpuguard/gpuguard/storage/ledger"
	"github.com/gpuguard/gpuguard/storage/poduse"
)

const (
	// The API server, and the walk of pods' files, delay a pull by this much at most.
	apiTimeout  = 2 * time.Second
	walkTimeout = 2 * time.Second
	// podPeriod is how soon a deleted pod's pull is cancelled.
	podPeriod = 2 * time.Second
	// Progress Events come at growing intervals, up to this.
	maxProgressPeriod = 10 * time.Minute
)

// nodePods returns nothing where the API server cannot be asked.
func (a *Admission) nodePods(ctx context.Context, site *site, only *workload.Pod) (pods []corev1.Pod, known bool) {
	cluster := a.Cluster(ctx, site.settings)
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

// runtimeUID is the UID that the runtime knows: a static pod's mirror has one of its own.
func runtimeUID(pod *corev1.Pod) string {
	if uid := pod.Annotations[corev1.MirrorPodAnnotationKey]; uid != "" {
		return uid
	}
	return string(pod.UID)
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp != nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// storageRequests returns each live pod's ephemeral-storage request, as the scheduler counted it.
func storageRequests(pods []corev1.Pod) map[string]int64 {
	requests := map[string]int64{}
	for i := range pods {
		total := resourcehelper.PodRequests(&pods[i], resourcehelper.PodResourcesOptions{})
		if bytes := total.StorageEphemeral().Value(); bytes > 0 && !hasEnded(&pods[i]) {
			requests[runtimeUID(&pods[i])] = min(bytes, maxRequest)
		}
	}
	return requests
}

// maxRequest keeps a sum of requests from overflowing.
const maxRequest = 1 << 50

// requests returns what the pull's pod, and by a setting the others, were promised and have yet to write.
func (a *Admission) requests(ctx context.Context, p *pull) ledger.Requests {
	all := p.settings.Reserve.CountPodRequests
	total := ledger.Requests{Device: p.site.layout.NodeFS, Own: p.request.Own}
	if p.pod.Name == "" && !all {
		return total
	}
	only := &p.pod
	if all {
		only = nil
	}
	pods, known := a.nodePods(ctx, p.site, only)
	if !known && a.Cluster(ctx, p.settings) != nil {
		log.G(ctx).Warn("the API server did not answer: ephemeral-storage requests are not counted")
	}
	requests := storageRequests(pods)
	if !all {
		maps.DeleteFunc(requests, func(uid string, _ int64) bool { return uid != p.pod.UID })
	}
	if len(requests) == 0 {
		return total
	}
	// Only pods with a sandbox count. The others may never start, and are judged when they pull.
	for _, use := range a.podUse(ctx, p.site, requests, true) {
		if use.Pod.UID == p.pod.UID {
			total.Own = use.Unwritten()
		} else {
			total.Others += use.Unwritten()
		}
	}
	return total
}

// podUse measures the node's pods, or only the started ones that have a request.
func (a *Admission) podUse(ctx context.Context, site *site, requests map[string]int64, onlyRequesting bool) []poduse.Use {
	ctx, cancel := context.WithTimeout(ctx, walkTimeout)
	defer cancel()
	pods, err := site.store.Pods(ctx)
	if err != nil {
		log.G(ctx).WithError(err).Warn("cannot list the node's pods")
	}
	if onlyRequesting {
		maps.DeleteFunc(pods, func(uid string, pod imagestore.Pod) bool { return requests[uid] == 0 || !pod.Ready })
	}
	uses := poduse.Meter{Store: site.store, KubeletRoot: site.facts.KubeletRoot}.Measure(ctx, slices.Collect(maps.Values(pods)))
	for i := range uses {
		uses[i].Request = requests[uses[i].Pod.UID]
	}
	return uses
}

func (a *Admission) allPodUse(ctx context.Context, site *site) []poduse.Use {
	pods, _ := a.nodePods(ctx, site, nil)
	return a.podUse(ctx, site, storageRequests(pods), false)
}

func (a *Admission) fillingPod(ctx context.Context, site *site) (poduse.Use, bool) {
	budgets, err := site.Budgets()
	if err != nil {
		return poduse.Use{}, false
	}
	return poduse.Filling(a.allPodUse(ctx, site), budgets[0].Usage)
}

// followPod cancels a pull whose pod has gone, which kubelet does not, and tells the pod of a long one's progress.
func (a *Admission) followPod(ctx context.Context, p *pull) {
	if !p.fromAPI || p.site == nil {
		return
	}
	period := p.settings.Reserve.ProgressAfter.Duration
	for next := time.Now().Add(period); sleep(ctx, podPeriod); {
		pods, known := a.nodePods(ctx, p.site, &p.pod)
		// Under a wrong name for the node, every pod would look gone.
		if known && a.nodeKnown.Load() && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return string(pod.UID) == p.pod.UID && !hasEnded(&pod) }) {
			a.stop(ctx, p, &stop{why: podDeleted})
			return
		}
		if period > 0 && time.Now().After(next) && len(p.need) > 0 {
			var progress Pull
			a.flight.locked(func() { progress = describePull(p) })
			go a.emit(ctx, p, kubeapi.Event{Reason: "PullProgress", Message: fmt.Sprintf("pulling image %q: %s", p.image, progress.Sentence())})
			period = min(2*period, max(period, maxProgressPeriod))
			next = time.Now().Add(period)
		}
	}
}

// emit sends an Event that is of no use in the journal.
func (a *Admission) emit(ctx context.Context, p *pull, event kubeapi.Event) {
	cluster := a.Cluster(ctx, p.settings)
	if cluster == nil || !p.fromAPI {
		return
	}
	event.Pod, event.Time = p.pod, time.Now()
	if err := cluster.Emit(ctx, event); err != nil && ctx.Err() == nil {
		log.G(ctx).WithError(err).Warn("cannot send an Event")
	}
}

// handBack evicts a refused pod, so that its controller makes another for the
// scheduler to place, and this one's GPUs are free.
func (a *Admission) handBack(ctx context.Context, p *pull, refusal error) {
	limit := p.settings.Reserve.RescheduleAttempts
	if limit == 0 || !p.fromAPI {
		return
	}
	cluster := a.Cluster(ctx, p.settings)
	// Kubelet tries each of a pod's credentials in turn, and the pod counts once.
	a.handingBack.Lock()
	defer a.handingBack.Unlock()
	pods, _ := a.nodePods(ctx, p.site, &p.pod)
	if cluster == nil || len(pods) != 1 || string(pods[0].UID) != p.pod.UID {
		return
	}
	controller, replaced := replacedBy(&pods[0])
	if !replaced {
		return
	}
	count, allowed := a.History.HandBack(string(controller.UID), limit, time.Now())
	if !allowed {
		log.G(ctx).Infof("keeping the pod: %s %q has had its %d handed back", controller.Kind, controller.Name, limit)
		return
	}
	if err := cluster.Evict(ctx, p.pod); err != nil {
		log.G(ctx).WithError(err).Warn("cannot hand the pod back")
		return
	}
	a.report(ctx, p, journal.Entry{
		Kind: journal.KindHandedBack, Cause: journal.CauseImageTooLarge,
		Message: fmt.Sprintf("evicted the pod for %s %q to make another (%d of %d): %v", controller.Kind, controller.Name, count, limit, refusal),
	})
}

// replacedBy returns the controller that would make the pod again, perhaps on
// another node. A pod that has started anything has work to lose.
func replacedBy(pod *corev1.Pod) (*metav1.OwnerReference, bool) {
	controller := metav1.GetControllerOf(pod)
	started := slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(s corev1.ContainerStatus) bool { return s.ContainerID != "" })
	return controller, controller != nil && controller.Kind != "DaemonSet" && controller.Kind != "Node" &&
		pod.Status.Phase == corev1.PodPending && !started && !hasEnded(pod)
}
