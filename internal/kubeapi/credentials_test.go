package kubeapi

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
	clientcmd "k8s.io/client-go/tools/clientcmd/api"
)

func TestRenewCredentialsRunsThePluginAheadOfTheRequest(t *testing.T) {
	var tokens []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tokens = append(tokens, r.Header.Get("Authorization"))
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write([]byte(`{"kind": "Node", "apiVersion": "v1"}`))
	}))
	defer server.Close()

	const version = "client.authentication.k8s.io/v1"
	runLog := filepath.Join(t.TempDir(), "runs")
	script := `echo run >> "$0"; echo '{"apiVersion": "` + version + `", "kind": "ExecCredential", "status": {"token": "secret"}}'`
	plugin := &clientcmd.ExecConfig{
		APIVersion: version, Command: "sh", Args: []string{"-c", script, runLog}, InteractiveMode: clientcmd.NeverExecInteractiveMode,
	}
	client, err := newClient(&rest.Config{Host: server.URL, ExecProvider: plugin}, "node")
	require.NoError(t, err)
	runs := func() int {
		data, _ := os.ReadFile(runLog)
		return strings.Count(string(data), "run")
	}

	require.NoError(t, client.renewCredentials(t.Context()))
	require.NoError(t, client.renewCredentials(t.Context()))
	assert.Equal(t, 1, runs())
	assert.Empty(t, tokens, "a renewal sends no request")

	_, err = client.NodeConditions(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{"Bearer secret"}, tokens)
	assert.Equal(t, 1, runs(), "the request must not wait for the plugin")
}
