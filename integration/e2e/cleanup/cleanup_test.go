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

// busyNodeArg, followed by a marker, makes the test binary run a node with one pod instead of the tests.
const busyNodeArg = "busy-node"

func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != busyNodeArg {
		os.Exit(m.Run())
	}
	status, err := node.Main(node.Options{Kind: node.Kubernetes}, runBusyNode)
	fmt.Println(err)
	os.Exit(status)
}

// runBusyNode runs inside the node. It starts a pod, prints the result and the name of the node's loop device for
// [startBusyNode] to read, and sleeps until the test stops the node.
func runBusyNode(ctx context.Context, n *node.Node) int {
	marker := os.Args[2]
	err := n.Start(ctx, node.Pod("busy", node.Guarded, node.Container("main", "workload", "pause", marker)))
	loopDevices, _ := filepath.Glob("/dev/loop*")
	fmt.Println(err, filepath.Base(loopDevices[0]))
	time.Sleep(node.Timeout())
	return 1
}

// busyNode describes a node with a running pod, as the test sees it from outside the node.
type busyNode struct {
	launcher *exec.Cmd
	// marker is a command-line argument of the node's own processes and of the pod's process.
	marker  string
	cgroups []string
	// backingFileAttr is the sysfs file that names the backing file of the node's loop device.
	backingFileAttr string
	// backingFile is the content of backingFileAttr while the node runs.
	backingFile []byte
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
	loopDevice, started := strings.CutPrefix(strings.TrimSpace(line), "<nil> ")
	require.True(t, started, line)

	b.backingFileAttr = "/sys/block/" + loopDevice + "/loop/backing_file"
	b.backingFile, err = os.ReadFile(b.backingFileAttr)
	require.NoError(t, err)

	for _, pid := range node.Processes(b.marker) {
		environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		for variable := range strings.SplitSeq(string(environment), "\x00") {
			if list, ok := strings.CutPrefix(variable, node.CgroupsVariable+"="); ok {
				b.cgroups = strings.Split(list, "\n")
			}
		}
	}
	require.NotEmpty(t, b.cgroups)
	return b
}

// stop signals the launcher, and waits until the node's processes have exited and its loop device is detached.
func (b busyNode) stop(t *testing.T, signal syscall.Signal) {
	t.Helper()
	require.NoError(t, b.launcher.Process.Signal(signal))
	require.Error(t, b.launcher.Wait())
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the node to stop", func() error {
		if pids := node.Processes(b.marker); len(pids) > 0 {
			return fmt.Errorf("processes %v are still running", pids)
		}
		// Another node may already use the same loop device, so compare the name of the backing file.
		backingFile, _ := os.ReadFile(b.backingFileAttr)
		if string(backingFile) == string(b.backingFile) {
			return errors.New("the node's loop device is still attached")
		}
		return nil
	}))
}

func TestInterruptedNodeLeavesNothingBehind(t *testing.T) {
	mountPoints := func() string { return node.Must(t, node.Run, "cut", "-d", " ", "-f2", "/proc/mounts") }
	before := mountPoints()

	// A launcher that gets SIGKILL cannot remove its cgroups, so the next launcher removes them.
	killed := startBusyNode(t)
	killed.stop(t, syscall.SIGKILL)
	interrupted := startBusyNode(t)
	assert.Equal(t, before, mountPoints())
	interrupted.stop(t, syscall.SIGINT)

	for _, dir := range append(killed.cgroups, interrupted.cgroups...) {
		assert.NoDirExists(t, dir)
	}
}
