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

// FollowCloud has the agent listen to a simulated cloud for the length of the test.
func (n *Node) FollowCloud(tb testing.TB, name config.Cloud, server *cloud.Server) {
	tb.Helper()
	// With the settings gone, a new agent withdraws the cloud's notices.
	undo(tb, func(ctx context.Context) error {
		return errors.Join(n.Agent.Restart(ctx), WaitNoNotices(ctx))
	})
	Configure(tb, fmt.Sprintf("[notices]\ncloud = %q\nendpoint = %q\n", name, server.URL))
	require.NoError(tb, Eventually(tb.Context(), Timeout(), "the agent to ask the cloud", func() error {
		if len(server.Requests()) < 2 {
			return errors.New("it has not")
		}
		return nil
	}))
}

// WaitNoNotices waits until the board has no notice with a deadline.
func WaitNoNotices(ctx context.Context) error {
	return Eventually(ctx, Timeout(), "the notices to be withdrawn", func() error {
		notices, err := notice.Store(paths.Notices).List()
		if slices.ContainsFunc(notices, func(n notice.Notice) bool { return !n.IsWarning() }) {
			return fmt.Errorf("the board has %v", notices)
		}
		return err
	})
}

// WaitCordon waits until the node is cordoned, or is not.
func (n *Node) WaitCordon(t *testing.T, cordoned bool) {
	t.Helper()
	require.NoError(t, n.WaitNode(t.Context(), "change its cordon", func(current *corev1.Node) bool { return current.Spec.Unschedulable == cordoned }))
}

// Notify runs "gpuguard notify", and withdraws the notice when the test ends.
func Notify(t *testing.T, flags ...string) string {
	t.Helper()
	undo(t, func(ctx context.Context) error {
		_, err := Run(ctx, "gpuguard", "notify", "--cancel")
		return err
	})
	return Must(t, Run, append([]string{"gpuguard", "notify"}, flags...)...)
}
