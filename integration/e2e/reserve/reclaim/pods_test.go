package reclaim

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
)

func write(t *testing.T, pod *corev1.Pod, path string, megabytes int) {
	t.Helper()
	node.Must(t, node.In(pod, "main"), "dd", "if=/dev/zero", "of="+path, "bs=1000000", fmt.Sprint("count=", megabytes))
}

// At a hundredth of the scale: a disk of 100 GB, a request of 50Gi and an image of 21.7 GB.
func TestTheSlowerIncident(t *testing.T) {
	const request = 50 << 30 / 100
	g := gatetest.New(t, suite.Node(t))
	g.PushSized(t, "train", incident.HugeImageSize)
	begin := func(t *testing.T) (job, neighbour *corev1.Pod) {
		t.Helper()
		g.ClearDiskPressureLater(t)
		job, neighbour = gatetest.Pod("job", "train", request), gatetest.Pod("neighbour", "base", 0)
		g.RunPods(t, neighbour)
		g.DeleteLater(t, job)
		return job, neighbour
	}
	t.Run("the gate refuses the pull", func(t *testing.T) {
		job, neighbour := begin(t)
		g.RequireAboveThreshold(t)
		assert.Contains(t, g.RefusePod(t, job, gatetest.Refused), "the pod's unwritten ephemeral-storage request 536.9 MB")
		require.NoError(t, g.Refresh(t.Context(), neighbour))
		assert.Equal(t, corev1.PodRunning, neighbour.Status.Phase)
	})
	t.Run("without it the pull succeeds, and the node evicts later", func(t *testing.T) {
		node.Configure(t, "[reserve]\nmode = 'off'")
		job, neighbour := begin(t)
		require.NoError(t, g.Start(t.Context(), job))
		write(t, job, "/tmp/data", 450)
		for _, pod := range []*corev1.Pod{neighbour, job} {
			require.NoError(t, g.WaitPod(t.Context(), pod, "be evicted", func() bool { return node.Evicted(pod) }))
		}
	})
}

func TestRunningPodsRequestsCountByASetting(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	tenant := gatetest.Pod("tenant", "base", 200*mb)
	node.Mount(tenant, "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	g.RunPods(t, tenant)
	write(t, tenant, "/work/a", 30)
	write(t, tenant, "/tmp/b", 20)
	g.Push(t, "app")
	g.LeaveSpaceForPulls(t, 200*mb)

	node.Configure(t, "[reserve]\ncount_pod_requests = true")
	assert.Regexp(t, `other pods' unwritten requests 1(49\.\d|50) MB`, g.Pull(t.Context(), "app"))
	node.Configure(t, "")
	require.NoError(t, g.Pull(t.Context(), "app"))
}

func TestImagesAreRemovedForThePodsRequestToo(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, noneIsRecent)
	old := stock(t, g, "a", "b", "c")
	g.PushSized(t, "app", 10*mb)
	g.LeaveSpaceForPulls(t, 100*mb)
	pod := gatetest.Pod("job", "app", 170*mb)
	g.RunPods(t, pod)
	assert.Equal(t, []string{"c"}, g.Has(t, old...))
	_, err := g.WaitEvent(t.Context(), pod, "removed an unused image of 60")
	require.NoError(t, err)
}

func TestARefusedPodIsHandedBackABoundedNumberOfTimes(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, "[reserve]\nreschedule_attempts = 2")
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20*mb)
	ofJob := func(name string) *corev1.Pod {
		pod := gatetest.Pod(name, "large", 0)
		pod.Spec.Containers[0] = node.WithGPUs(pod.Spec.Containers[0], len(node.GPUs))
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: "train", UID: "the-job", Controller: new(true)}}
		return pod
	}
	// Each takes all the GPUs, so the next is admitted only because the last has let go of them.
	for attempt := 1; attempt <= 2; attempt++ {
		pod := ofJob(fmt.Sprint("train-", attempt))
		g.RefusePod(t, pod, fmt.Sprintf(`evicted the pod for Job "train" to make another (%d of 2)`, attempt))
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the pod to go", func() error {
			if err := g.Refresh(t.Context(), pod); !apierrors.IsNotFound(err) {
				return fmt.Errorf("it is %s", pod.Status.Phase)
			}
			return nil
		}))
		require.NoError(t, g.Gate.Restart(t.Context()))
	}
	for _, pod := range []*corev1.Pod{ofJob("train-3"), gatetest.Pod("bare", "large", 0)} {
		g.RefusePod(t, pod, "Back-off pulling image")
		require.NoError(t, g.Refresh(t.Context(), pod))
		assert.Nil(t, pod.DeletionTimestamp, pod.Name)
	}
	assert.Contains(t, g.Gate.Log(), "has had its 2 handed back")
}

func TestStatusNamesThePodThatFillsTheDisk(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	// As docker:dind does, the image keeps Docker's data in a volume of its own.
	require.NoError(t, g.PushImageWithVolume("dind", "/var/lib/docker"))
	entitled, runner := gatetest.Pod("entitled", "base", 200*mb), gatetest.Pod("runner", "dind", 0)
	g.RunPods(t, entitled, runner)
	write(t, entitled, "/tmp/data", 150)
	assert.Nil(t, g.Status(t).Filling)
	write(t, runner, "/var/lib/docker/layer", 100)
	text := node.Must(t, node.Run, "gpuguard", "status")
	t.Log(text)
	assert.Regexp(t, `Pod default/runner is filling the disk: it has written 100(\.\d)? MB`, text)
}
