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

// longRunningTrainerPod returns a pod whose trainer saves at once when it is
// signalled, reports that it has saved, and keeps running.
func longRunningTrainerPod(trainer incident.Trainer) *corev1.Pod {
	container := node.Container("trainer", trainer.Command(0, "-stay", "-answer", "ok")...)
	return incident.TrainerPod(string(trainer), node.Guarded, container)
}

// One preemption is announced three times: by the cloud, by the cloud again after
// the agent has crashed, and by the power button.
func TestRepeatedPreemptionNoticesSignalOnce(t *testing.T) {
	n := suite.Node(t)
	logind := n.StartLogind(t, time.Minute)
	gcp := cloud.GCP(t)
	n.WatchCloud(t, config.CloudGCP, gcp)
	worker := incident.NewSpotWorker("spot", 6*time.Second, false)
	incident.RunTrainers(t, n, worker.Pod, worker.Trainer, worker.Uploader)

	gcp.Set(cloud.GCPPreempted, "TRUE")
	require.NoError(t, worker.Trainer.Wait(t.Context(), "signal"))
	requestsBeforeCrash := len(gcp.Requests())
	n.Agent.Stop(syscall.SIGKILL)
	require.NoError(t, n.Agent.Start(t.Context()))
	require.Eventually(t, func() bool {
		return len(gcp.Requests()) >= requestsBeforeCrash+4
	}, node.Timeout(), 10*time.Millisecond)
	require.NoError(t, logind.WaitLock(t.Context()))
	require.NoError(t, logind.PowerOff(t.Context()))
	_, err := logind.WaitPowerOff(t.Context())
	require.NoError(t, err)

	assert.Equal(t, []string{incident.USR1}, worker.Trainer.Signals())
	assert.Contains(t, worker.Trainer.TraceLines("notice")[0].Detail, `"source":"gcp-preemption"`)
	assert.True(t, worker.Uploaded(), "the upload must finish before the power is cut")
	assert.Equal(t, journal.DetailCloudPreemption, incident.Why(t, worker.Pod, journal.KindExit).Detail)
	require.NoError(t, logind.CancelShutdown(t.Context()))
}

func TestPreemptionIsReportedForAnUnannotatedPod(t *testing.T) {
	n := suite.Node(t)
	aws := cloud.AWS(t)
	n.WatchCloud(t, config.CloudAWS, aws)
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
	var syslogEntry journal.Entry
	require.NoError(t, json.Unmarshal([]byte(line), &syslogEntry))
	assert.Equal(t, incident.Why(t, pod, journal.KindNotice).Timeline, []journal.Entry{syslogEntry})
	assert.Equal(t, journal.DetailCloudPreemption, syslogEntry.Detail)
	assert.Contains(t, node.Must(t, node.Run, "kubectl", "logs", pod.Name), cause)
	assert.Regexp(t, `default/unannotated +the cloud preempted the node\n`, node.Must(t, node.Run, "gpuguard", "why"))

	aws.Set(cloud.AWSSpot, "")
	report := incident.Why(t, pod, journal.KindNoticeEnded)
	assert.Equal(t, journal.CauseUnknown, report.Cause, "a withdrawn notice must not be reported as the cause")
}

func TestWithdrawnCloudEventUncordonsTheNode(t *testing.T) {
	n := suite.Node(t)
	azure := cloud.Azure(t)
	trainer := incident.Trainer("spared")
	n.WatchCloud(t, config.CloudAzure, azure)
	pod := longRunningTrainerPod(trainer)
	incident.RunTrainers(t, n, pod, trainer)

	redeploy := cloud.AzureEvent("Redeploy", cloud.AzureMachine, time.Now().Add(4*time.Minute))
	azure.Set(cloud.AzureEvents, cloud.AzureDocument(redeploy))
	assert.Equal(t, journal.DetailCloudMaintenance, incident.Why(t, pod, journal.KindDone).Detail)
	n.WaitCordon(t, true)
	late := incident.Trainer("late")
	latePod := longRunningTrainerPod(late)
	incident.RunTrainers(t, n, latePod, late)
	incident.Why(t, latePod, journal.KindNotice)

	azure.Set(cloud.AzureEvents, cloud.AzureDocument())
	n.WaitCordon(t, false)
	assert.Empty(t, late.Signals(), "a pod that starts under a notice has nothing to save yet")
	assert.Equal(t, []string{incident.USR1}, trainer.Signals())
}

func TestDiskWarningSignalsOnlyPodsThatOptIn(t *testing.T) {
	n := suite.Node(t)
	n.ClearDiskPressureLater(t)
	n.ForgetDiskWarning(t)
	optedIn, other := incident.Trainer("wary"), incident.Trainer("unwary")
	pod := longRunningTrainerPod(optedIn)
	pod.Annotations["gpuguard.io/checkpoint-on"] = "stop,warning"
	incident.RunTrainers(t, n, pod, optedIn)
	incident.RunTrainers(t, n, longRunningTrainerPod(other), other)

	for free := 0.8; len(optedIn.Signals()) == 0; free -= 0.03 {
		require.Greater(t, free, 0.2, "no warning came before kubelet's eviction threshold of 15%")
		require.NoError(t, n.LeaveFree(free))
		time.Sleep(time.Second)
	}
	require.NoError(t, optedIn.Wait(t.Context(), "saved"))
	assert.Regexp(t, `"kind":"warning","source":"disk".*imagefs.available.*at this speed`,
		optedIn.TraceLines("notice")[0].Detail)
	assert.Empty(t, other.Signals())
	n.WaitCordon(t, false)
}
