//go:build vm

package power

import (
	"errors"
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

// pastLogind is a save that outlasts logind's default delay of 5 s by far.
const pastLogind = 25 * time.Second

// TestPower runs once in each boot, and begins by checking how the last one ended.
func TestPower(t *testing.T) {
	n := suite.Node(t)
	node.KeepOffTheMachine(t, incident.TraceDir)
	notices, err := notice.Store(paths.Notices).List()
	require.NoError(t, err)
	require.Empty(t, notices, "no notice survives a reboot")

	button, bypass := incident.NewSpotWorker("button", pastLogind, false), incident.NewSpotWorker("bypass", pastLogind, true)
	switch node.Reboots() {
	case 0:
		n.AgentUnderSystemd(t)
		start(t, n, button)
		node.PressPowerButton(t)
	case 1:
		assertSavedAndSent(t, button)
		n.AgentUnderSystemd(t)
		start(t, n, bypass)
		// As acpid's script does, this goes to systemd and not to logind.
		node.Reboot(t, func() {
			node.Must(t, node.Run, "systemctl", "start", "--no-block", "--job-mode=replace-irreversibly", "poweroff.target")
		})
	case 2:
		assertSavedAndSent(t, bypass)
		preempt(t, n)
		node.CutPower(t)
	default:
		report, err := incident.WaitReport(t.Context(), "cut-"+node.Name, journal.KindNotice)
		require.NoError(t, err)
		assert.Equal(t, journal.DetailCloudPreemption, report.Detail)
		t.Log(node.Must(t, node.Run, "gpuguard", "why"))
	}
}

func start(t *testing.T, n *node.Node, w incident.SpotWorker) {
	t.Helper()
	n.RunPod(t, w.Pod)
	require.NoError(t, errors.Join(w.Trainer.Wait(t.Context(), "ready"), w.Uploader.Wait(t.Context(), "ready")))
}

func assertSavedAndSent(t *testing.T, w incident.SpotWorker) {
	t.Helper()
	name := w.Pod.Name + "-" + node.Name
	t.Log(node.Must(t, node.Run, "gpuguard", "why", name))
	assert.Equal(t, []string{incident.USR1}, w.Trainer.Signals(), "one signal, and none from systemd")
	assert.True(t, w.Trainer.Saved())
	assert.True(t, w.Uploaded())
	report, err := incident.WaitReport(t.Context(), name, journal.KindExit)
	require.NoError(t, err)
	assert.Equal(t, journal.DetailNodeShutdown, report.Detail)
}

// preempt returns as soon as the cause is in journald and the journal. The pod has no annotation.
func preempt(t *testing.T, n *node.Node) {
	t.Helper()
	gcp := cloud.GCP(t)
	n.FollowCloud(t, "gcp", gcp)
	n.RunPod(t, node.Pod("cut", node.Guarded, node.Container("trainer")))
	gcp.Set(cloud.GCPPreempted, "TRUE")
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the line in journald", func() error {
		lines, err := node.Run(t.Context(), "journalctl", "--boot", "--identifier=gpuguard", "--output=cat", "_TRANSPORT=syslog")
		if err == nil && (!strings.HasPrefix(lines, `{"version":1,`) || !strings.Contains(lines, `"detail":"cloud-preemption"`)) {
			return fmt.Errorf("it has %q", lines)
		}
		return err
	}))
	// Well short of the 30 s after which the kernel writes pages back by itself.
	time.Sleep(time.Second)
}
