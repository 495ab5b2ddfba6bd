// Package cleanup tests that the test node leaves nothing on the machine.
package cleanup

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/integration/node"
)

const busyNodeArg = "busy-node"

func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != busyNodeArg {
		os.Exit(m.Run())
	}
	status, err := node.Main(node.Options{Kind: node.Kubernetes}, func(ctx context.Context, n *node.Node) int {
		err := n.Start(ctx, node.Pod("busy", node.Guarded, node.Container("main", "workload", "pause", os.Args[2])))
		loops, _ := filepath.Glob("/dev/loop*")
		fmt.Println(err, filepath.Base(loops[0]))
		time.Sleep(node.Timeout())
		return 1
	})
	fmt.Println(err)
	os.Exit(status)
}

// busyNode is a node with a pod running, seen from outside.
type busyNode struct {
	launcher *exec.Cmd
	// marker is an argument of the node's own processes and of the pod's.
	marker  string
	cgroups []string
	// backingFile is the sysfs file of the node's loop device, and disk its content.
	backingFile string
	disk        []byte
}

func startBusyNode(t *testing.T) busyNode {
	t.Helper()
	b := busyNode{marker: rand.Text()}
	b.launcher = exec.Command(os.Args[0], busyNodeArg, b.marker)
	output, err := b.launcher.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, b.launcher.Start())
	t.Cleanup(func() {
		_ = b.launcher.Process.Signal(syscall.SIGTERM)
		_ = b.launcher.Wait()
	})
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	if strings.HasPrefix(line, node.ErrMissing.Error()) && os.Getenv("CI") == "" {
		t.Skip(line)
	}
	loop, started := strings.CutPrefix(strings.TrimSpace(line), "<nil> ")
	require.True(t, started, line)

	b.backingFile = "/sys/block/" + loop + "/loop/backing_file"
	b.disk, err = os.ReadFile(b.backingFile)
	require.NoError(t, err)
	for _, pid := range node.Processes(b.marker) {
		environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		for variable := range strings.SplitSeq(string(environment), "\x00") {
			if list, found := strings.CutPrefix(variable, node.CgroupsVariable+"="); found {
				b.cgroups = strings.Split(list, "\n")
			}
		}
	}
	require.NotEmpty(t, b.cgroups)
	return b
}

// end signals the launcher, and waits for the node's processes and disk to go.
func (b busyNode) end(t *testing.T, signal syscall.Signal) {
	t.Helper()
	require.NoError(t, b.launcher.Process.Signal(signal))
	require.Error(t, b.launcher.Wait())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the node to go", func() error {
		if pids := node.Processes(b.marker); len(pids) > 0 {
			return fmt.Errorf("processes %v still run", pids)
		}
		// Another node may have taken the device since.
		if disk, _ := os.ReadFile(b.backingFile); string(disk) == string(b.disk) {
			return errors.New("its loop device is still attached")
		}
		return nil
	}))
}

func TestAnInterruptedNodeLeavesNothing(t *testing.T) {
	mounts := func() string { return node.Must(t, node.Run, "cut", "-d", " ", "-f2", "/proc/mounts") }
	before := mounts()
	// A killed launcher can remove no cgroups, so the next one does it.
	killed := startBusyNode(t)
	killed.end(t, syscall.SIGKILL)
	interrupted := startBusyNode(t)
	assert.Equal(t, before, mounts())
	interrupted.end(t, syscall.SIGINT)

	for _, dir := range append(killed.cgroups, interrupted.cgroups...) {
		assert.NoDirExists(t, dir)
	}
}
