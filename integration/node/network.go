package node

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const cniConfigPath = "/etc/cni/net.d/10-pods.conflist"

// cniConfigTemplate takes two arguments: whether the node is the pods' gateway, and more entries for the plugin list.
const cniConfigTemplate = `{
  "cniVersion": "1.0.0", "name": "pods",
  "plugins": [{
    "type": "bridge", "bridge": "pods0", "isGateway": %t,
    "ipam": {"type": "host-local", "subnet": "10.201.0.0/24"}
  }%s]
}`

func setUpNetwork(ctx context.Context) error {
	commands := []string{
		"link set lo up",
		// The node needs a second interface, because kubelet and the API server refuse a loopback address.
		"link add node0 type bridge",
		"address add " + nodeIP + "/32 dev node0",
		"link set node0 up",
	}
	for _, command := range commands {
		if _, err := Run(ctx, strings.Fields("busybox ip "+command)...); err != nil {
			return err
		}
	}
	return WriteFile(cniConfigPath, fmt.Sprintf(cniConfigTemplate, false, ""))
}

// RouteToPods lets the node reach the IP addresses and host ports of the pods that start after the call.
func (n *Node) RouteToPods(t *testing.T) {
	t.Helper()
	// Debian's package creates the iptables symlink during installation, and the package is only unpacked here.
	binDir := t.TempDir()
	iptables, err := debianProgram("iptables-legacy")
	require.NoError(t, err)
	require.NoError(t, os.Symlink(iptables, binDir+"/iptables"))

	const portmapPlugin = `, {"type": "portmap", "capabilities": {"portMappings": true}}`
	require.NoError(t, WriteFile(cniConfigPath, fmt.Sprintf(cniConfigTemplate, true, portmapPlugin)))
	require.NoError(t, n.Containerd.Restart(t.Context(),
		"PATH="+binDir+":"+os.Getenv("PATH"),
		"XTABLES_LIBDIR="+debianPath("usr/lib/*-linux-gnu/xtables"),
	))
}
