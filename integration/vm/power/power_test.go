//go:build vm

package power

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/integration/incident"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/journal"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// slowSave is the duration of a save that takes much longer than logind's default shutdown delay of 5 s.
const slowSave = 25 * time.Second

// This test runs once in each of four boots. Each later boot first checks how the previous boot ended.
func TestShutdownAndPowerCut(t *testing.T) {
	n := suite.Node(t)
	node.MountHostVolume(t, incident.TraceDir)
	notices, err := notice.Store(paths.Notices).List()
	require.NoError(t, err)
	require.Empty(t, notices, "no notice may survive a reboot")

	buttonWorker := incident.NewSpotWorker("button", slowSave, false)
	bypassWorker := incident.NewSpotWorker("bypass", slowSave, true)
	switch node.Reboots() {
	case 0:
		n.AgentUnderSystemd(t)
		startWorker(t, n, buttonWorker)
		node.PressPowerButton(t)
	case 1:
		assertSavedAndUploaded(t, buttonWorker)
		n.AgentUnderSystemd(t)
		startWorker(t, n, bypassWorker)
		// Request the shutdown directly from systemd and bypass logind, as acpid's script does.
		node.Reboot(t, func() {
			node.Must(t, node.Run, "systemctl", "start", "--no-block", "--job-mode=replace-irreversibly", "poweroff.target")
		})
	case 2:
		assertSavedAndUploaded(t, bypassWorker)
		startPodAndPreempt(t, n)
		node.CutPower(t)
	default:
		report, err := incident.WaitReport(t.Context(), "cut-"+node.Name, journal.KindNotice)
		require.NoError(t, err)
		assert.Equal(t, journal.DetailCloudPreemption, report.Detail)
		t.Log(node.Must(t, node.Run, "gpuguard", "why"))
	}
}

func startWorker(t *testing.T, n *node.Node, worker incident.SpotWorker) {
	t.Helper()
	n.RunPod(t, worker.Pod)
	require.NoError(t, worker.Trainer.Wait(t.Context(), "ready"))
	require.NoError(t, worker.Uploader.Wait(t.Context(), "ready"))
}

// assertSavedAndUploaded checks that the worker saved and uploaded its checkpoint during the previous
// shutdown, and that "gpuguard why" names the shutdown as the cause.
func assertSavedAndUploaded(t *testing.T, worker incident.SpotWorker) {
	t.Helper()
	// Kubelet appends the node's name to the name of a static pod.
	podName := worker.Pod.Name + "-" + node.Name
	t.Log(node.Must(t, node.Run, "gpuguard", "why", podName))
	assert.Equal(t, []string{incident.USR1}, worker.Trainer.Signals(),
		"the trainer must get the checkpoint signal once, and no signal from systemd")
	assert.True(t, worker.Trainer.Saved())
	assert.True(t, worker.Uploaded())

	report, err := incident.WaitReport(t.Context(), podName, journal.KindExit)
	require.NoError(t, err)
	assert.Equal(t, journal.DetailNodeShutdown, report.Detail)
}

// startPodAndPreempt starts a pod that has no checkpoint annotation, and makes the simulated cloud preempt the
// node. It returns shortly after the preemption is recorded in journald and in gpuguard's journal.
func startPodAndPreempt(t *testing.T, n *node.Node) {
	t.Helper()
	gcp := cloud.GCP(t)
	n.WatchCloud(t, "gcp", gcp)
	n.RunPod(t, node.Pod("cut", node.Guarded, node.Container("trainer")))

	gcp.Set(cloud.GCPPreempted, "TRUE")
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the preemption to appear in journald", func() error {
		lines, err := node.Run(t.Context(),
			"journalctl", "--boot", "--identifier=gpuguard", "--output=cat", "_TRANSPORT=syslog")
		if err != nil {
			return err
		}
		if !strings.HasPrefix(lines, `{"version":1,`) || !strings.Contains(lines, `"detail":"cloud-preemption"`) {
			return fmt.Errorf("journald has %q", lines)
		}
		return nil
	}))
	// Wait much less than the 30 s after which the kernel writes dirty pages to disk on its own. The entry
	// then survives the power cut only if gpuguard has synced it.
	time.Sleep(time.Second)
}
