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

// newGate returns the gate of the suite's node, and restarts the gate cleanly when the test ends. A clean stop resets
// the gate's crash count, so the crashes of one test do not affect the next test.
func newGate(t *testing.T) gatetest.Gate {
	t.Helper()
	n := suite.Node(t)
	t.Cleanup(func() { require.NoError(t, n.Gate.Restart(context.WithoutCancel(t.Context()))) })
	return gatetest.New(t, n)
}

func killAndRestart(t *testing.T, daemon *node.Daemon) {
	t.Helper()
	daemon.Stop(syscall.SIGKILL)
	require.NoError(t, daemon.Start(t.Context()))
}

// awaitReconnection waits until both "gpuguard status" and a pull through the gate succeed.
func awaitReconnection(t *testing.T, g gatetest.Gate) {
	t.Helper()
	require.NoError(t, node.Eventually(t.Context(), node.Timeout(), "the gate to reconnect", func() error {
		if _, err := node.Run(t.Context(), "gpuguard", "status"); err != nil {
			return err
		}
		return g.Pull(t.Context(), "base")
	}))
}

func TestPodStartsAfterTheGateIsKilledDuringItsPull(t *testing.T) {
	g := newGate(t)
	stall := g.Stall(g.Push(t, "app"))
	g.LeaveSpaceForPulls(t, 110*mb)
	pod := gatetest.Pod("patient", "app", 0)
	g.DeleteLater(t, pod)
	require.NoError(t, g.Create(t.Context(), pod))
	stall.AwaitHalf(t)

	killAndRestart(t, g.Gate)
	stall.AwaitDrop(t)
	stall.Resume()
	require.NoError(t, g.WaitPod(t.Context(), pod, "run", func() bool { return pod.Status.Phase == "Running" }))
}

func TestPullCompletesWhileTheGateIsFrozen(t *testing.T) {
	g := newGate(t)
	stall := g.Stall(g.Push(t, "app"))
	pull := g.StartPull(t, "app")
	stall.AwaitHalf(t)

	require.NoError(t, node.Freeze(t.Context(), g.Gate.PID()))
	stall.Resume()
	err := node.Eventually(t.Context(), node.Timeout(), "the pull to complete", func() error {
		if len(g.PresentImages(t, "app")) == 0 {
			return os.ErrNotExist
		}
		return nil
	})
	// Resume the gate before checking the error, so that a failure does not leave the gate frozen.
	require.NoError(t, syscall.Kill(g.Gate.PID(), syscall.SIGCONT))
	require.NoError(t, err)
	require.NoError(t, pull.Wait())
	assert.Zero(t, g.Status(t).Filesystems[0].Bytes.Reserved)
}

func TestGateOnlyForwardsAfterRepeatedCrashes(t *testing.T) {
	g := newGate(t)
	node.Configure(t, "[reserve]\nfloor = '99%'")
	g.PushSized(t, "a", 10*mb)
	g.PushSized(t, "b", 10*mb)
	for range 5 {
		require.ErrorContains(t, g.Pull(t.Context(), "a"), gatetest.Refused)
		killAndRestart(t, g.Gate)
	}
	require.NoError(t, g.Pull(t.Context(), "a"))
	_, err := node.Run(t.Context(), "gpuguard", "status")
	require.ErrorContains(t, err, "only forwards after repeated crashes")

	require.NoError(t, g.Gate.Restart(t.Context()))
	require.ErrorContains(t, g.Pull(t.Context(), "b"), gatetest.Refused)
}

func TestGateCleansUpAfterContainerdIsKilledDuringUnpack(t *testing.T) {
	g := newGate(t)
	zeros := registry.File{Name: "zeros", Data: make([]byte, 400*mb)}
	firstLayer, err := registry.NewLayer(ocispec.MediaTypeImageLayerGzip, registry.RandomFile("seed", 100), zeros)
	require.NoError(t, err)
	// The last layer stalls, so the pull cannot complete, however fast the first layer unpacks.
	lastLayer := g.PushSized(t, "scratch", 4*mb)
	require.NoError(t, g.PushImage("app", firstLayer, lastLayer))
	stall := g.Stall(lastLayer)
	g.PushSized(t, "other", 40*mb)
	g.LeaveSpaceForPulls(t, 450*mb)
	before, err := g.Disk()
	require.NoError(t, err)

	// Kill containerd as soon as the pull has written 50 MB.
	pull := g.StartPull(t, "app")
	minFree := gatetest.WatchDisk(t.Context(), g.Node)
	deadline := time.Now().Add(node.Timeout())
	for minFree() > before.Available-50*mb {
		require.True(t, time.Now().Before(deadline), "timed out waiting for containerd to unpack the first layer")
		time.Sleep(time.Millisecond)
	}
	g.Containerd.Stop(syscall.SIGKILL)
	require.Error(t, pull.Wait())
	_, err = g.Client.ImageFsInfo(t.Context(), &cri.ImageFsInfoRequest{})
	require.Error(t, err)

	require.NoError(t, g.Containerd.Start(t.Context()))
	awaitReconnection(t, g)
	g.AwaitStatus(t, "the partly unpacked snapshot to be removed", func(api.Status) bool {
		return !strings.Contains(node.Must(t, node.Run, "ctr", "-n", "k8s.io", "snapshots", "ls"), "extract-")
	})
	stall.Resume()
	require.NoError(t, g.Pull(t.Context(), "app"))
	require.ErrorContains(t, g.Pull(t.Context(), "other"), gatetest.Refused)

	// Remove containerd's lease for the interrupted pull, which would keep the layer on the disk for a day.
	node.Must(t, node.Run, "sh", "-c", "ctr -n k8s.io leases ls -q | grep -v gpuguard | xargs -r ctr -n k8s.io leases rm")
}

func TestGateStartsWithDamagedStateFiles(t *testing.T) {
	g := newGate(t)
	g.Push(t, "large")
	g.LeaveSpaceForPulls(t, 20*mb)
	damagedContents := []string{
		"",
		`{"version":1,"data":[{"ima`,
		`{"version":1,"data":[{"root":{"digest":"x"},"plan":{"layers":[{"download":-5}]}},null]}`,
	}
	for i, content := range damagedContents {
		g.Gate.Stop(syscall.SIGTERM)
		for _, path := range []string{paths.Ledger, paths.PullHistory, paths.GateStarts} {
			require.NoError(t, node.WriteFile(path, content))
		}
		require.NoError(t, g.Gate.Start(t.Context()))

		smallImage := fmt.Sprint("small", i)
		g.PushSized(t, smallImage, mb)
		require.NoError(t, g.Pull(t.Context(), smallImage))
		require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)
		assert.Empty(t, g.Status(t).Pulls)
	}
}

func TestGateStartsAndAnswersOnAFullDisk(t *testing.T) {
	g := newGate(t)
	g.PushSized(t, "app", mb)
	filler := paths.State + "/filler"
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(filler)) })
	require.NoError(t, g.LeaveFree(0.02))
	_, err := node.Run(t.Context(), "dd", "if=/dev/zero", "of="+filler, "bs=4096")
	require.ErrorContains(t, err, "No space left")

	killAndRestart(t, g.Gate)
	require.ErrorContains(t, g.Pull(t.Context(), "app"), gatetest.Refused)
	_, err = g.Client.ImageFsInfo(t.Context(), &cri.ImageFsInfoRequest{})
	require.NoError(t, err, "kubelet needs ImageFsInfo to evict pods")
	require.NoError(t, g.RemoveBallast())
	require.NoError(t, g.Pull(t.Context(), "app"))
}

func TestGateUsesTheLastGoodConfigWhenTheFileIsInvalid(t *testing.T) {
	g := newGate(t)
	require.NoError(t, g.LeaveFree(0.9))
	g.Push(t, "large")
	g.PushSized(t, "tiny", 1000)
	node.Configure(t, "[reserve]\nfloor = '85%'\n")
	require.ErrorContains(t, g.Pull(t.Context(), "large"), gatetest.Refused)

	// An invalid config file does not prevent the gate from starting.
	node.Configure(t, "[reserve]\nfloor = 'plenty'\n")
	killAndRestart(t, g.Gate)
	require.NoError(t, g.Pull(t.Context(), "tiny"))
	require.ErrorContains(t, g.Pull(t.Context(), "large"), "(reserve.floor = 85%)", "the last good config is still in effect")
	assert.Equal(t, 1, strings.Count(g.Gate.Log(), `config.toml: line 2: \"plenty\" is not a size`))
}

func TestGateForwardsToAnotherImageService(t *testing.T) {
	g := newGate(t)
	conn, err := containerd.Dial("/run/containerd/containerd.sock")
	require.NoError(t, err)
	defer conn.Close()

	// Like the keychain proxies of the SOCI and stargz snapshotters, this proxy records the credentials of each pull.
	// It serves only the CRI image service, and none of containerd's native APIs.
	var password atomic.Value
	keychain := gatetest.ImageServiceOnly(conn, func(request *cri.PullImageRequest) {
		password.Store(request.GetAuth().GetPassword())
	})
	listener, err := socket.Listen(t.Context(), "/run/keychain.sock")
	require.NoError(t, err)
	go func() { _ = keychain.Serve(listener) }()
	defer keychain.Stop()
	node.Configure(t, "[reserve]\nupstream = 'unix:///run/keychain.sock'")
	require.NoError(t, g.Gate.Restart(t.Context()))

	g.Push(t, "first")
	g.Push(t, "second")
	g.LeaveSpaceForPulls(t, gatetest.SpaceForOneImage)
	awaitReconnection(t, g)
	_, err = g.Client.PullImage(t.Context(), &cri.PullImageRequest{
		Image: &cri.ImageSpec{Image: node.Image("first")},
		Auth:  &cri.AuthConfig{Password: "for the snapshotter"},
	})
	require.NoError(t, err)
	assert.Equal(t, "for the snapshotter", password.Load())
	require.ErrorContains(t, g.Pull(t.Context(), "second"), gatetest.Refused)
}
