package kubeapi

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// execKubeconfig is a kubeconfig whose credential plugin is cat. Its parameters are the server's URL and cat's file.
const execKubeconfig = `current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}]
users: [{name: u, user: {exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: cat, args: [%q]}}}]`

func TestNodePodsCanBeCancelledWhileTheCredentialPluginIsStuck(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	dir := t.TempDir()
	fifo := filepath.Join(dir, "fifo")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	kubeconfig := filepath.Join(dir, "kubeconfig")
	require.NoError(t, os.WriteFile(kubeconfig, fmt.Appendf(nil, execKubeconfig, server.URL, fifo), 0o600))
	client, err := New(kubeconfig, "node")
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	// OpenFile returns when the plugin has opened the FIFO. The plugin then blocks on reading it until the test ends.
	go func() {
		if writer, err := os.OpenFile(fifo, os.O_WRONLY, 0); err == nil {
			defer writer.Close()
			cancel()
			<-t.Context().Done()
		}
	}()
	_, err = client.NodePods(ctx, nil)
	require.ErrorIs(t, err, context.Canceled)
}
