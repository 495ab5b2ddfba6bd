package reclaim

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/storage/api"
)

// writeZeros writes a file of the given size in the pod's "main" container.
func writeZeros(t *testing.T, pod *corev1.Pod, path string, megabytes int) {
	t.Helper()
	node.Must(t, node.In(pod, "main"), "dd", "if=/dev/zero", "of="+path, "bs=1000000", fmt.Sprint("count=", megabytes))
}

// This is a slower form of [incident.HugeImage]: the image fits, but the disk fills later, when the pod uses its
// ephemeral-storage request. The test models a disk of 100 GB, a request of 50Gi and an image of 21.7 GB at 1/100 scale.
func TestGateRefusesAPullThatLeavesNoSpaceForThePodsRequest(t *testing.T) {
	const request = 50 << 30 / 100
	g := gatetest.New(t, suite.Node(t))
	g.PushSized(t, "train", incident.HugeImageSize)
	setUp := func(t *testing.T) (trainer, neighbour *corev1.Pod) {
		t.Helper()
		g.ClearDiskPressureLater(t)
		trainer = gatetest.Pod("job", "train", request)
		neighbour = gatetest.Pod("neighbour", "base", 0)
		g.RunPods(t, neighbour)
		g.DeleteLater(t, trainer)
		return trainer, neighbour
	}

	t.Run("the gate refuses the pull", func(t *testing.T) {
		trainer, neighbour := setUp(t)
		g.RequireAboveThreshold(t)
		description := g.RequirePodRefused(t, trainer, gatetest.Refused)
		assert.Contains(t, description, "the pod's unwritten ephemeral-storage request 536.9 MB")
		require.NoError(t, g.Refresh(t.Context(), neighbour))
		assert.Equal(t, corev1.PodRunning, neighbour.Status.Phase)
	})

	t.Run("with Reserve off the pull succeeds and kubelet evicts the pods later", func(t *testing.T) {
		node.Configure(t, "[reserve]\nmode = 'off'")
		trainer, neighbour := setUp(t)
		require.NoError(t, g.Start(t.Context(), trainer))
		writeZeros(t, trainer, "/tmp/data", 450)
		for _, pod := range []*corev1.Pod{neighbour, trainer} {
			require.NoError(t, g.WaitPod(t.Context(), pod, "be evicted", func() bool { return node.Evicted(pod) }))
		}
	})
}

func TestCountPodRequestsIncludesTheRequestsOfRunningPods(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	tenant := gatetest.Pod("tenant", "base", 200*mb)
	node.Mount(tenant, "/work", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	g.RunPods(t, tenant)
	writeZeros(t, tenant, "/work/a", 30)
	writeZeros(t, tenant, "/tmp/b", 20)
	g.Push(t, "app")
	g.LeaveSpaceForPulls(t, 200*mb)

	node.Configure(t, "[reserve]\ncount_pod_requests = true")
	assert.Regexp(t, `other pods' unwritten requests 1(49\.\d|50) MB`, g.Pull(t.Context(), "app"))
	node.Configure(t, "")
	require.NoError(t, g.Pull(t.Context(), "app"))
}

// Kubelet removes the images itself if the pod ever writes what it has requested.
func TestGateRemovesNoImagesForThePodsRequest(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "a", "b", "c")
	g.PushSized(t, "app", 45*mb)
	g.LeaveSpaceForPulls(t, 120*mb)

	g.RunPods(t, gatetest.Pod("job", "app", 170*mb))
	assert.Equal(t, oldImages, g.PresentImages(t, oldImages...))
}

func TestGateRemovesNoImageThatCannotComeBackOrThatAPodNames(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig)
	oldImages := pullImages(t, g, "named", "built", "unused")
	// As after a build, the image has a name that no registry has served.
	node.Must(t, node.Run, "ctr", "-n", "k8s.io", "images", "tag", node.Image("built"), "local.test/built:1")

	waiting := gatetest.Pod("waiting", "named", 0)
	waiting.Spec.InitContainers = []corev1.Container{node.Container("init")}
	g.Submit(t, waiting)
	// The gate uses its list of the node's pods for 5 s.
	time.Sleep(5 * time.Second)
	g.PushSized(t, "large", 60*mb)
	g.PushSized(t, "app", 45*mb)
	g.LeaveSpaceForPulls(t, 45*mb)
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "would free only 60")

	pod := gatetest.Pod("job", "app", 0)
	g.RunPods(t, pod)
	assert.Equal(t, []string{"named", "built"}, g.PresentImages(t, oldImages...))
	_, err := g.WaitEvent(t.Context(), pod, "removed an unused image of 60")
	require.NoError(t, err)
}

func TestGateHeedsKubeletsImageCollectionAndPinsKeptImages(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, removeRecentConfig+"keep_images = ['registry.test/kept']")
	pullImages(t, g, "kept", "unused")
	listing, err := g.Client.ListImages(t.Context(), &cri.ListImagesRequest{})
	require.NoError(t, err)
	pinned := map[string]bool{}
	for _, image := range listing.GetImages() {
		pinned[image.GetRepoTags()[0]] = image.GetPinned()
	}
	assert.True(t, pinned[node.Image("kept")])
	assert.False(t, pinned[node.Image("unused")])

	g.PushSized(t, "app", 45*mb)
	g.LeaveSpaceForPulls(t, 45*mb)
	require.Equal(t, api.FitsAfterRemoval, g.Estimate(t, "app").Verdict)
	for _, setting := range []string{"imageGCHighThresholdPercent: 100", "imageMinimumGCAge: 1h"} {
		g.ReconfigureKubelet(t, setting)
		assert.Equal(t, api.NotNow, g.Estimate(t, "app").Verdict, setting)
	}
}

func TestSmallAndCriticalPullsGoThrough(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	g.PushSized(t, "tiny", mb)
	g.PushSized(t, "cleaner", 15*mb)
	g.RunPods(t, gatetest.Pod("large-request", "tiny", 800*mb))

	require.NoError(t, g.LeaveFree(0.1))
	g.PushSized(t, "also-tiny", mb)
	require.NoError(t, g.Pull(t.Context(), "also-tiny"))
	require.ErrorContains(t, g.Pull(t.Context(), "cleaner"), gatetest.Refused)
	critical := gatetest.Pod("cleaner", "cleaner", 0)
	critical.Spec.PriorityClassName = "system-node-critical"
	g.RunPods(t, critical)
}

func TestRescheduleAttemptsLimitsEvictionsOfRefusedPods(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	node.Configure(t, "[reserve]\nreschedule_attempts = 2")
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20*mb)
	newJobPod := func(name string) *corev1.Pod {
		pod := gatetest.Pod(name, "large", 0)
		pod.Spec.Containers[0] = node.WithGPUs(pod.Spec.Containers[0], len(node.GPUs))
		pod.OwnerReferences = []metav1.OwnerReference{{
			APIVersion: "batch/v1",
			Kind:       "Job",
			Name:       "train",
			UID:        "the-job",
			Controller: new(true),
		}}
		return pod
	}

	// Each pod requests all the GPUs, so kubelet admits a pod only if the previous pod has released them.
	for attempt := 1; attempt <= 2; attempt++ {
		pod := newJobPod(fmt.Sprint("train-", attempt))
		g.RequirePodRefused(t, pod, fmt.Sprintf(`evicted the pod for Job "train" to make another (%d of 2)`, attempt))
		require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the pod to be deleted", func() error {
			if err := g.Refresh(t.Context(), pod); !apierrors.IsNotFound(err) {
				return fmt.Errorf("the pod's phase is %s", pod.Status.Phase)
			}
			return nil
		}))
		require.NoError(t, g.Gate.Restart(t.Context()))
	}

	// The gate does not evict a pod whose Job has used all its attempts, or a pod that has no controller.
	for _, pod := range []*corev1.Pod{newJobPod("train-3"), gatetest.Pod("bare", "large", 0)} {
		g.RequirePodRefused(t, pod, "Back-off pulling image")
		require.NoError(t, g.Refresh(t.Context(), pod))
		assert.Nil(t, pod.DeletionTimestamp, pod.Name)
	}
	assert.Contains(t, g.Gate.Log(), "has reached its limit of 2 evictions")
}

func TestStatusNamesThePodThatFillsTheDisk(t *testing.T) {
	g := gatetest.New(t, suite.Node(t))
	// Like docker:dind, the image declares a volume for Docker's data.
	require.NoError(t, g.PushImageWithVolume("dind", "/var/lib/docker"))
	withRequest := gatetest.Pod("entitled", "base", 200*mb)
	runner := gatetest.Pod("runner", "dind", 0)
	g.RunPods(t, withRequest, runner)

	// A pod that stays within its ephemeral-storage request is not reported.
	writeZeros(t, withRequest, "/tmp/data", 150)
	assert.Nil(t, g.Status(t).Filling)

	writeZeros(t, runner, "/var/lib/docker/layer", 100)
	output := node.Must(t, node.Run, "gpuguard", "status")
	t.Log(output)
	assert.Regexp(t, `Pod default/runner is filling the disk: it has written 100(\.\d)? MB`, output)
}
