package drain

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// settleTime is longer than the agent needs to evict a pod that is due.
const settleTime = 4 * time.Second

func TestNoticeMovesEachKindOfPod(t *testing.T) {
	c := startCluster(t)
	const (
		onFailure, service, starting = incident.Trainer("on-failure"), incident.Trainer("service"), incident.Trainer("starting")
		ended, daemon, bare          = incident.Trainer("ended"), incident.Trainer("daemon"), incident.Trainer("bare")
	)
	restarting := template(onFailure, onFailure.Command(time.Second))
	restarting.Spec.RestartPolicy = corev1.RestartPolicyOnFailure
	c.createJob(batchv1.JobSpec{BackoffLimit: new(int32(1)), Template: restarting})
	c.createJob(batchv1.JobSpec{Template: template(ended, ended.Command(0))})
	c.createDeployment(template(service, service.Command(time.Second)))

	withInit := template(starting, starting.Command(0))
	fetch := withInit.Spec.Containers[0]
	fetch.Name, fetch.Command = "fetch", []string{"sh", "-c", "echo 0 ready >>" + starting.Path() + "; exec sleep 1000"}
	withInit.Spec.InitContainers = []corev1.Container{fetch}
	withInit.Spec.TerminationGracePeriodSeconds = new(int64(1))
	c.createJob(batchv1.JobSpec{Template: withInit})

	staying := template(daemon, daemon.Command(0, "-stay", "-answer", "ok"))
	staying.Spec.RestartPolicy = corev1.RestartPolicyAlways
	c.create(appsv1.DaemonSet{
		TypeMeta:   metav1.TypeMeta{APIVersion: "apps/v1", Kind: "DaemonSet"},
		ObjectMeta: metav1.ObjectMeta{Name: string(daemon)},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: staying.Labels}, Template: staying},
	})
	barePod := incident.TrainerPod(string(bare), node.Guarded, node.Container("trainer", bare.Command(0, "-stay", "-answer", "ok")...))
	incident.RunTrainers(t, c.Node, barePod, bare)

	first := map[incident.Trainer]*corev1.Pod{}
	for _, trainer := range []incident.Trainer{onFailure, service, starting, ended, daemon} {
		first[trainer] = c.firstPod(trainer)
	}
	node.Notify(t, "--reason", "spot reclaim", "--in", "4m")

	for _, trainer := range []incident.Trainer{onFailure, service, starting, ended} {
		assert.Empty(t, c.replacement(trainer, first[trainer]).Spec.NodeName, "the replacement of %s must not come to this node", trainer)
		assert.Len(t, trainer.TraceLines("ready"), 1, "%s must not restart in place", trainer)
	}
	for _, trainer := range []incident.Trainer{onFailure, service, ended, daemon, bare} {
		assert.True(t, trainer.Saved(), trainer)
	}
	for _, trainer := range []incident.Trainer{onFailure, service, starting} {
		c.requireEvent(first[trainer], "evicted the pod so that it is replaced")
		assert.Equal(t, journal.CauseNotice, incident.Why(t, first[trainer], journal.KindDrained, journal.KindCause).Cause)
	}
	for _, pod := range []*corev1.Pod{first[ended], first[daemon], barePod} {
		c.requireNotEvicted(pod)
	}
	c.requireEvent(first[ended], "reported as 143")
	metrics, err := incident.Scrape(t.Context(), config.Default().Metrics.Address)
	require.NoError(t, err)
	assert.Contains(t, metrics, `gpuguard_pod_stops_total{cause="notice"} 4`)
	assert.Contains(t, metrics, `gpuguard_checkpoint_saves_total{outcome="exited"} 3`)
	assert.Contains(t, metrics, `gpuguard_checkpoint_save_duration_seconds_count{outcome="acknowledged"} 2`)

	node.Notify(t, "--cancel")
	c.waitStarts(onFailure, 2)
	c.waitStarts(service, 2)
	status := node.Must(t, node.Run, "kubectl", "get", "job", string(onFailure), "--output=jsonpath={.status.failed} {.status.active}")
	assert.Equal(t, "1 1", status, "the notice must cost the Job one retry")
}

func TestPodsAreEvictedJustInTimeAndAPinnedPodDoesNotLoop(t *testing.T) {
	c := startCluster(t)
	const plain, pinned = incident.Trainer("plain"), incident.Trainer("pinned")
	unannotated := template(plain, plain.Command(3*time.Second))
	unannotated.Annotations = nil
	c.createDeployment(unannotated)
	withNodeName := template(pinned, pinned.Command(0))
	withNodeName.Spec.NodeName = node.Name
	c.createDeployment(withNodeName)
	plainPod := c.firstPod(plain)
	c.firstPod(pinned)

	// The grace period is 10 s, so "just in time" is 15 s before the deadline.
	justInTime := time.Now().Add(15 * time.Second)
	node.Notify(t, "--reason", "spot reclaim", "--in", "30s")
	c.replacement(plain, plainPod)
	require.NoError(t, plain.Wait(t.Context(), "saved"))
	assert.Equal(t, []string{incident.TERM}, plain.Signals())
	assert.False(t, plain.TraceLines("signal")[0].Time.Before(justInTime), "the pod must run for as long as it can")

	// The second pod arrived after the notice, and is evicted just in time. The third pod stays.
	c.waitStarts(pinned, 3)
	assert.False(t, pinned.TraceLines("signal")[1].Time.Before(justInTime))
	time.Sleep(settleTime)
	assert.Len(t, pinned.TraceLines("ready"), 3)
	assert.Len(t, pinned.Signals(), 2)
}

func TestDisruptionBudgetDelaysTheEvictionButNotTheSignal(t *testing.T) {
	c := startCluster(t)
	const guarded = incident.Trainer("budgeted")
	c.createDeployment(template(guarded, guarded.Command(0, "-stay", "-answer", "ok")))
	pod := c.firstPod(guarded)
	node.Must(t, node.Run, "kubectl", "create", "poddisruptionbudget", "all", "--selector=app=budgeted", "--min-available=1")
	node.Must(t, node.Run, "kubectl", "wait", "poddisruptionbudget/all", "--for=jsonpath={.status.currentHealthy}=1")

	node.Notify(t, "--reason", "spot reclaim", "--in", "4m")
	c.requireEvent(pod, "disruption budget")
	assert.True(t, guarded.Saved())
	c.requireNotEvicted(pod)

	node.Must(t, node.Run, "kubectl", "patch", "poddisruptionbudget/all", "--type=merge", `--patch={"spec":{"minAvailable":0}}`)
	c.replacement(guarded, pod)
}

func TestEvictionWaitsForTheAPIServerAndEndsWithTheNotice(t *testing.T) {
	c := startCluster(t)
	const service = incident.Trainer("cut-off")
	c.createDeployment(template(service, service.Command(0, "-stay", "-answer", "ok")))
	pod := c.firstPod(service)

	thaw := c.APIServer.FreezeForTest(t)
	node.Notify(t, "--reason", "false alarm", "--in", "4m")
	require.NoError(t, service.Wait(t.Context(), "saved"))
	time.Sleep(time.Second)
	node.Notify(t, "--cancel")
	thaw()
	time.Sleep(settleTime)
	c.requireNotEvicted(pod)
	c.WaitCordon(t, false)

	thaw = c.APIServer.FreezeForTest(t)
	node.Notify(t, "--reason", "spot reclaim", "--in", "4m")
	time.Sleep(settleTime)
	thaw()
	c.replacement(service, pod)
}

func TestAnotherHandlerDrainsDuringTheSave(t *testing.T) {
	c := startCluster(t)
	const job = incident.Trainer("drained-twice")
	c.createJob(batchv1.JobSpec{Template: template(job, job.Command(3*time.Second))})
	pod := c.firstPod(job)
	t.Cleanup(func() {
		_, err := node.Run(context.WithoutCancel(t.Context()), "kubectl", "uncordon", node.Name)
		assert.NoError(t, err)
	})

	node.Must(t, node.Run, "kubectl", "cordon", node.Name)
	node.Notify(t, "--reason", "spot reclaim", "--in", "2m")
	require.NoError(t, c.API.Pods(pod.Namespace).EvictV1(t.Context(), &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}}))

	report := incident.Why(t, pod, journal.KindExit, journal.KindCause)
	assert.True(t, job.Saved())
	assert.Equal(t, []string{incident.USR1}, job.Signals())
	assert.Equal(t, journal.CauseNotice, report.Cause)
	assert.NotContains(t, incident.Kinds(report), journal.KindDrained)
	node.Notify(t, "--cancel")
	time.Sleep(time.Second)
	c.WaitCordon(t, true)
}

func TestDrainSettingLimitsTheEvictions(t *testing.T) {
	c := startCluster(t)
	const optedIn, plain = incident.Trainer("opted-in"), incident.Trainer("not-opted-in")
	c.createDeployment(template(optedIn, optedIn.Command(0, "-stay", "-answer", "ok")))
	unannotated := template(plain, plain.Command(0))
	unannotated.Annotations = nil
	c.createDeployment(unannotated)
	optedInPod, plainPod := c.firstPod(optedIn), c.firstPod(plain)

	node.Configure(t, "[notices]\ndrain = 'off'")
	node.Notify(t, "--reason", "spot reclaim", "--in", "10s")
	time.Sleep(settleTime)
	assert.True(t, optedIn.Saved())
	c.requireNotEvicted(optedInPod)

	node.Configure(t, "[notices]\ndrain = 'opted-in'")
	c.replacement(optedIn, optedInPod)
	c.requireNotEvicted(plainPod)
	assert.Empty(t, plain.Signals())
}
