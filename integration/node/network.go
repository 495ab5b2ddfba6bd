package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const cniConfigPath = "/etc/cni/net.d/10-pods.conflist"

const cniConfigTemplate = `{
  "cniVersion": "1.0.0", "name": "pods",
  "plugins": [{"type": "bridge", "bridge": "pods0", "isGateway": %t, "ipam": {"type": "host-local", "subnet": "10.201.0.0/24"}}%s]
}`

func setUpNetwork(ctx context.Context) error {
	for _, command := range []string{
		"link set lo up",
		// Kubelet and the API server refuse a loopback address.
		"link add node0 type bridge",
		"address add " + nodeIP + "/32 dev node0",
		"link set node0 up",
	} {
		if _, err := Run(ctx, strings.Fields("busybox ip "+command)...); err != nil {
			return err
		}
	}
	return WriteFile(cniConfigPath, fmt.Sprintf(cniConfigTemplate, false, ""))
}

// RouteToPods lets the node reach the addresses and host ports of later pods.
func (n *Node) RouteToPods(t *testing.T) {
	t.Helper()
	// Debian's package makes this link only as it is installed.
	links := t.TempDir()
	iptables, err := debianProgram("iptables-legacy")
	require.NoError(t, errors.Join(err,
		os.Symlink(iptables, links+"/iptables"),
		WriteFile(cniConfigPath, fmt.Sprintf(cniConfigTemplate, true, `, {"type": "portmap", "capabilities": {"portMappings": true}}`)),
	))
	require.NoError(t, n.Containerd.Restart(t.Context(), "PATH="+links+":"+os.Getenv("PATH"), "XTABLES_LIBDIR="+debianPath("usr/lib/*-linux-gnu/xtables")))
}
