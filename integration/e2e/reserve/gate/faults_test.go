package gate

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/integration/gatetest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/integration/registry"
	"github.com/gpuguard/gpuguard/internal/containerd"
	"github.com/gpuguard/gpuguard/internal/paths"
	"github.com/gpuguard/gpuguard/internal/socket"
	"github.com/gpuguard/gpuguard/storage/api"
)

// newGate stops the gate in good order when the test ends, so that no test's crashes count in the next.
func newGate(t *testing.T) gatetest.Gate {
	t.Helper()
	n := suite.Node(t)
	t.Cleanup(func() { require.NoError(t, n.Gate.Restart(context.WithoutCancel(t.Context()))) })
	return gatetest.New(t, n)
}

func crash(t *testing.T, daemon *node.Daemon) {
	t.Helper()
	daemon.Stop(syscall.SIGKILL)
	require.NoError(t, daemon.Start(t.Context()))
}

func awaitReconnection(t *testing.T, g gatetest.Gate) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to reconnect", func() error {
		if _, err := node.Run(t.Context(), "gpuguard", "status"); err != nil {
			return err
		}
		return g.Pull(t.Context(), "base")
	}))
}

func TestKillingTheGateInMidPull(t *testing.T) {
	g := newGate(t)
	stall := g.Stall(g.Push(t, "app"))
	g.LeaveSpaceForPulls(t, 110*mb)
	pod := gatetest.Pod("patient", "app", 0)
	g.DeleteLater(t, pod)
	require.NoError(t, g.Create(t.Context(), pod))
	stall.AwaitHalf(t)
	crash(t, g.Gate)
	stall.AwaitDrop(t)
	stall.Resume()
	require.NoError(t, g.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == "Running" }))
}

func TestFreezingTheGateInMidPull(t *testing.T) {
	g := newGate(t)
	stall := g.Stall(g.Push(t, "app"))
	pull := g.Begin(t, "app")
	stall.AwaitHalf(t)
	require.NoError(t, node.Freeze(t.Context(), g.Gate.PID()))
	stall.Resume()
	err := node.Eventually(t.Context(), node.Timeout(), "the pull to land", func() error {
		if len(g.Has(t, "app")) == 0 {
			return os.ErrNotExist
		}
		return nil
	})
	require.NoError(t, syscall.Kill(g.Gate.PID(), syscall.SIGCONT))
	require.NoError(t, err)
	require.NoError(t, pull.Wait())
	assert.Zero(t, g.Status(t).Filesystems[0].Bytes.Reserved)
}

func TestAGateThatKeepsCrashingOnlyForwards(t *testing.T) {
	g := newGate(t)
	node.Configure(t, "[reserve]\nfloor = '99%'")
	g.PushSized(t, "a", mb)
	g.PushSized(t, "b", mb)
	for range 5 {
		require.ErrorContains(t, g.Pull(t.Context(), "a"), gatetest.Refused)
		crash(t, g.Gate)
	}
	require.NoError(t, g.Pull(t.Context(), "a"))
	_, err := node.Run(t.Context(), "gpuguard", "status")
	require.ErrorContains(t, err, "only forwards after repeated crashes")

	require.NoError(t, g.Gate.Restart(t.Context()))
	require.ErrorContains(t, g.Pull(t.Context(), "b"), gatetest.Refused)
}

func TestKillingContainerdInMidUnpack(t *testing.T) {
	g := newGate(t)
	layer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, registry.RandomFile("seed", 100), registry.File{Name: "zeros", Data: make([]byte, 400*mb)})
	require.NoError(t, err)
	// The pull cannot end, however fast the first layer unpacks.
	last := g.PushSized(t, "scratch", 4*mb)
	require.NoError(t, g.PushImage("app", layer, last))
	stall := g.Stall(last)
	g.PushSized(t, "other", 40*mb)
	g.LeaveSpaceForPulls(t, 450*mb)
	before, err := g.Disk()
	require.NoError(t, err)
	pull := g.Begin(t, "app")
	lowest := gatetest.WatchDisk(t.Context(), g.Node)
	for deadline := time.Now().Add(node.Timeout()); lowest() > before.Available-50*mb; time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "nothing is being unpacked")
	}
	g.Containerd.Stop(syscall.SIGKILL)
	require.Error(t, pull.Wait())
	_, err = g.Client.ImageFsInfo(t.Context(), &cri.ImageFsInfoRequest{})
	require.Error(t, err)

	require.NoError(t, g.Containerd.Start(t.Context()))
	awaitReconnection(t, g)
	g.AwaitStatus(t, "the half snapshot to be removed", func(api.Status) bool {
		return !strings.Contains(node.Must(t, node.Run, "ctr", "-n", "k8s.io", "snapshots", "ls"), "extract-")
	})
	stall.Resume()
	require.NoError(t, g.Pull(t.Context(), "app"))
	require.ErrorContains(t, g.Pull(t.Context(), "other"), gatetest.Refused)
	// containerd's lease from the lost pull would hold the layer for a day.
	node.Must(t, node.Run, "sh", "-c", "ctr -n k8s.io leases ls -q | grep -v gpuguard | xargs -r ctr -n k8s.io leases rm")
}

func TestDamagedStateFiles(t *testing.T) {
	g := newGate(t)
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20*mb)
	for i, text := range []string{"", `{"version":1,"data":[{"ima`, `{"version":1,"data":[{"root":{"digest":"x"},"plan":{"layers":[{"download":-5}]}},null]}`} {
		g.Gate.Stop(syscall.SIGTERM)
		for _, path := range []string{paths.Ledger, paths.PullHistory, paths.GateStarts} {
			require.NoError(t, node.WriteFile(path, text))
		}
		require.NoError(t, g.Gate.Start(t.Context()))
		g.PushSized(t, fmt.Sprint("small", i), mb)
		require.NoError(t, g.Pull(t.Context(), fmt.Sprint("small", i)))
		require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)
		assert.Empty(t, g.Status(t).Pulls)
	}
}

func TestAFullDisk(t *testing.T) {
	g := newGate(t)
	g.PushSized(t, "app", mb)
	filler := paths.State + "/filler"
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(filler)) })
	require.NoError(t, g.LeaveFree(0.02))
	_, err := node.Run(t.Context(), "dd", "if=/dev/zero", "of="+filler, "bs=4096")
	require.ErrorContains(t, err, "No space left")

	crash(t, g.Gate)
	require.ErrorContains(t, g.Pull(t.Context(), "app"), gatetest.Refused)
	_, err = g.Client.ImageFsInfo(t.Context(), &cri.ImageFsInfoRequest{})
	require.NoError(t, err, "kubelet needs this to evict")
	require.NoError(t, g.RemoveBallast())
	require.NoError(t, g.Pull(t.Context(), "app"))
}

func TestABadSettingsFileStopsNoPull(t *testing.T) {
	g := newGate(t)
	require.NoError(t, g.LeaveFree(0.9))
	g.Push(t, "large")
	g.PushSized(t, "tiny", 1000)
	node.Configure(t, "[reserve]\nfloor = '85%'\n")
	require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)

	// Nor does it keep the gate from starting.
	node.Configure(t, "[reserve]\nfloor = 'plenty'\n")
	crash(t, g.Gate)
	require.NoError(t, g.Pull(t.Context(), "tiny"))
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "(reserve.floor = 85%)", "the last good settings are in force")
	assert.Equal(t, 1, strings.Count(g.Gate.Log(), `config.toml: line 2: \"plenty\" is not a size`))
}

func TestTheGateChainsWithAnotherImageService(t *testing.T) {
	g := newGate(t)
	conn, err := containerd.Dial("/run/containerd/containerd.sock")
	require.NoError(t, err)
	defer conn.Close()
	// As those of SOCI and stargz do, it takes note of the credentials and serves nothing of containerd's own.
	var password atomic.Value
	keychain := gatetest.ImageServiceOnly(conn, func(request *cri.PullImageRequest) { password.Store(request.GetAuth().GetPassword()) })
	listener, err := socket.Listen(t.Context(), "/run/keychain.sock")
	require.NoError(t, err)
	go func() { _ = keychain.Serve(listener) }()
	defer keychain.Stop()
	node.Configure(t, "[reserve]\nupstream = 'unix:///run/keychain.sock'")
	require.NoError(t, g.Gate.Restart(t.Context()))

	g.Push(t, "first")
	g.Push(t, "second")
	g.LeaveSpaceForPulls(t, gatetest.RoomForOne)
	awaitReconnection(t, g)
	_, err = g.Client.PullImage(t.Context(), &cri.PullImageRequest{Image: &cri.ImageSpec{Image: node.Image("first")}, Auth: &cri.AuthConfig{Password: "for the snapshotter"}})
	require.NoError(t, err)
	assert.Equal(t, "for the snapshotter", password.Load())
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
}
