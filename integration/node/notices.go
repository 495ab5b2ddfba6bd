package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuguard/gpuguard/hooks/notice"
	"github.com/gpuguard/gpuguard/integration/cloud"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// WatchCloud configures the agent to watch a simulated metadata service until the test ends.
// It returns when the service has received two requests.
func (n *Node) WatchCloud(tb testing.TB, name config.Cloud, server *cloud.Server) {
	tb.Helper()
	// This cleanup runs after Configure has removed the config file. The restarted agent withdraws the cloud's notices.
	undo(tb, func(ctx context.Context) error {
		restartErr := n.Agent.Restart(ctx)
		waitErr := WaitNoNotices(ctx)
		return errors.Join(restartErr, waitErr)
	})
	Configure(tb, fmt.Sprintf("[notices]\ncloud = %q\nendpoint = %q\n", name, server.URL))
	require.NoError(tb, Eventually(tb.Context(), Timeout(), "the agent to query the metadata service", func() error {
		if len(server.Requests()) < 2 {
			return errors.New("the service has received fewer than two requests")
		}
		return nil
	}))
}

// WaitNoNotices waits until the notice store has no notice with a deadline. Warnings may remain.
func WaitNoNotices(ctx context.Context) error {
	return Eventually(ctx, Timeout(), "the notices to be withdrawn", func() error {
		notices, err := notice.Store(paths.Notices).List()
		if slices.ContainsFunc(notices, func(n notice.Notice) bool { return !n.IsWarning() }) {
			return fmt.Errorf("the notice store has %v", notices)
		}
		return err
	})
}

// WaitCordon waits until the Node object's spec.unschedulable equals cordoned.
func (n *Node) WaitCordon(t *testing.T, cordoned bool) {
	t.Helper()
	require.NoError(t, n.WaitNode(t.Context(), "be cordoned or uncordoned", func(node *corev1.Node) bool {
		return node.Spec.Unschedulable == cordoned
	}))
}

// Notify runs "gpuguard notify" and returns its output. The notice is withdrawn when the test ends.
func Notify(t *testing.T, flags ...string) string {
	t.Helper()
	undo(t, func(ctx context.Context) error {
		_, err := Run(ctx, "gpuguard", "notify", "--cancel")
		return err
	})
	return Must(t, Run, append([]string{"gpuguard", "notify"}, flags...)...)
}

// ForgetDiskWarning ends a warning that an earlier test has caused, and makes the agent forget that test's writes.
func (n *Node) ForgetDiskWarning(t *testing.T) {
	t.Helper()
	require.NoError(t, n.Agent.Restart(t.Context()))
	_, err := notice.Store(paths.Notices).Withdraw(notice.SourceDisk)
	require.NoError(t, err)
}
