package notices

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/journal"
)

// stayer is a pod whose job saves at once, says so and goes on.
func stayer(job incident.Trainer) *corev1.Pod {
	return incident.TrainerPod(string(job), node.Guarded, node.Container("trainer", job.Command(0, "-stay", "-answer", "ok")...))
}

// The worker hears of the one preemption three times: from the cloud, from it
// again after the agent's crash, and from the power button.
func TestSpotIncident(t *testing.T) {
	n := suite.Node(t)
	logind, gcp := n.StartLogind(t, time.Minute), cloud.GCP(t)
	n.FollowCloud(t, config.CloudGCP, gcp)
	w := incident.NewSpotWorker("spot", 6*time.Second, false)
	incident.RunTrainers(t, n, w.Pod, w.Trainer, w.Uploader)

	gcp.Set(cloud.GCPPreempted, "TRUE")
	require.NoError(t, w.Trainer.Wait(t.Context(), "signal"))
	asked := len(gcp.Requests())
	n.Agent.Stop(syscall.SIGKILL)
	require.NoError(t, n.Agent.Start(t.Context()))
	require.Eventually(t, func() bool { return len(gcp.Requests()) >= asked+4 }, node.Timeout(), 10*time.Millisecond)
	require.NoError(t, logind.WaitLock(t.Context()))
	require.NoError(t, logind.PowerOff(t.Context()))
	_, err := logind.WaitOff(t.Context())
	require.NoError(t, err)

	assert.Equal(t, []string{incident.USR1}, w.Trainer.Signals())
	assert.Contains(t, w.Trainer.Marks("notice")[0].Detail, `"source":"gcp-preemption"`)
	assert.True(t, w.Uploaded(), "before the power goes")
	assert.Equal(t, journal.DetailCloudPreemption, incident.Why(t, w.Pod, journal.KindExit).Detail)
	require.NoError(t, logind.CancelShutdown(t.Context()))
}

func TestPreemptionIncident(t *testing.T) {
	n := suite.Node(t)
	aws := cloud.AWS(t)
	n.FollowCloud(t, config.CloudAWS, aws)
	pod := node.Pod("unannotated", node.Guarded, node.Container("trainer"))
	n.RunPods(t, pod)
	aws.Set(cloud.AWSSpot, cloud.SpotAction(time.Now().Add(2*time.Minute)))

	const cause = "EC2 will terminate the spot instance"
	_, err := n.WaitEvent(t.Context(), pod, cause)
	require.NoError(t, err)
	lines := n.Syslog.Lines()
	index := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, string(pod.UID)) })
	require.GreaterOrEqual(t, index, 0)
	_, line, _ := strings.Cut(lines[index], " gpuguard: ")
	var shipped journal.Entry
	require.NoError(t, json.Unmarshal([]byte(line), &shipped))
	assert.Equal(t, incident.Why(t, pod, journal.KindNotice).Timeline, []journal.Entry{shipped})
	assert.Equal(t, journal.DetailCloudPreemption, shipped.Detail)
	assert.Contains(t, node.Must(t, node.Run, "kubectl", "logs", pod.Name), cause)
	assert.Contains(t, node.Must(t, node.Run, "gpuguard", "why"), "default/unannotated  the cloud preempted the node\n")

	aws.Set(cloud.AWSSpot, "")
	assert.Equal(t, journal.CauseUnknown, incident.Why(t, pod, journal.KindNoticeEnded).Cause, "a withdrawn notice explains nothing")
}

func TestAWithdrawnEventOpensTheNodeAgain(t *testing.T) {
	n := suite.Node(t)
	azure, job := cloud.Azure(t), incident.Trainer("spared")
	n.FollowCloud(t, config.CloudAzure, azure)
	pod := stayer(job)
	incident.RunTrainers(t, n, pod, job)

	azure.Set(cloud.AzureEvents, cloud.AzureDocument(cloud.AzureEvent("Redeploy", cloud.AzureMachine, time.Now().Add(4*time.Minute))))
	assert.Equal(t, journal.DetailCloudMaintenance, incident.Why(t, pod, journal.KindDone).Detail)
	n.WaitCordon(t, true)
	late := incident.TrainerPod("late", node.Guarded, node.Container("main"))
	late.Annotations["gpuguard.io/checkpoint-on"] = "notice"
	n.RefusePod(t, late, "Azure has scheduled Redeploy")

	azure.Set(cloud.AzureEvents, cloud.AzureDocument())
	n.WaitCordon(t, false)
	require.NoError(t, n.WaitPod(t.Context(), late, "run", func() bool { return late.Status.Phase == corev1.PodRunning }))
	assert.Equal(t, []string{incident.USR1}, job.Signals())
}

func TestADiskThatIsFillingWarnsThoseWhoAsk(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	wary, other := incident.Trainer("wary"), incident.Trainer("unwary")
	pod := stayer(wary)
	pod.Annotations["gpuguard.io/checkpoint-on"] = "stop,warning"
	incident.RunTrainers(t, n, pod, wary)
	incident.RunTrainers(t, n, stayer(other), other)

	for free := 0.8; len(wary.Signals()) == 0; free -= 0.03 {
		require.Greater(t, free, 0.2, "no warning came ahead of kubelet's 15%")
		require.NoError(t, n.LeaveFree(free))
		time.Sleep(time.Second)
	}
	require.NoError(t, wary.Wait(t.Context(), "saved"))
	assert.Regexp(t, `"kind":"warning","source":"disk".*imagefs.available.*at this speed`, wary.Marks("notice")[0].Detail)
	assert.Empty(t, other.Signals())
	n.WaitCordon(t, false)
}
