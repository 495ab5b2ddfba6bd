package install

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/cmd/gpuguard/doctor"
	"github.com/gpuguard/gpuguard/integration/installtest"
	"github.com/gpuguard/gpuguard/integration/node"
	"github.com/gpuguard/gpuguard/internal/paths"
)

// withInstallation is [withPackage] on a node that has been set up.
func withInstallation(t *testing.T) *node.Node {
	t.Helper()
	n := withPackage(t)
	withRuntimeClass(t)
	node.Must(t, gpuguard, "install", "--restart")
	require.NoError(t, n.AwaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)
	return n
}

func assertFinding(t *testing.T, check string, status doctor.Status, pattern string) {
	t.Helper()
	finding := installtest.Doctor(t, installtest.Program)[check]
	assert.Equal(t, status, finding.Status, finding.Detail)
	assert.Regexp(t, pattern, finding.Detail+" | "+finding.Fix)
}

func TestTheDoctorFindsEachFault(t *testing.T) {
	n := withInstallation(t)
	assertFinding(t, "fence", doctor.OK, "the kernel refuses a foreign GPU")

	containerds, block, _ := strings.Cut(read(t, node.ContainerdConfigFile), "# BEGIN gpuguard")
	stockCopy := t.TempDir()
	node.Must(t, node.Run, "cp", node.Tool(t, "bin/containerd-shim-runc-v2"), stockCopy+"/containerd-shim-gpuguard-v2")
	node.Must(t, node.Run, "cp", "/usr/bin/gpuguard-hook", stockCopy)
	for name, c := range map[string]struct{ old, new, check, want string }{
		"plain runc":               {"runtime_path", "#", "handler", "runs the stock shim.*runtime_path"},
		"a missing shim":           {"/usr/bin/", "/gone/", "handler", "the shim cannot run.*install the package again"},
		"another program":          {"/usr/bin", stockCopy, "handler", "another program under the shim's name"},
		"no pod annotations":       {"pod_annotations", "#", "annotations", `give it pod_annotations = \["gpuguard.io/\*"\]`},
		"no container annotations": {"container_annotations", "#", "annotations", "give it container_annotations"},
		"the wrong cgroup driver":  {"SystemdCgroup = false", "SystemdCgroup = true", "cgroups", "uses the cgroupfs cgroup driver.*SystemdCgroup = false"},
	} {
		t.Run(name, func(t *testing.T) {
			replaceFile(t, node.ContainerdConfigFile, containerds+"# BEGIN gpuguard"+strings.Replace(block, c.old, c.new, 1), "containerd")
			assertFinding(t, c.check, doctor.Fail, c.want)
		})
	}
	t.Run("a typo", func(t *testing.T) {
		replaceFile(t, paths.Config, "[fence]\nmod = 'off'\n")
		assertFinding(t, "settings", doctor.Fail, `line 2: unknown key "fence.mod"`)
	})
	t.Run("a floor below kubelet's", func(t *testing.T) {
		replaceFile(t, paths.Config, "reserve.floor = '10MB'")
		assertFinding(t, "floor", doctor.Fail, "below kubelet's imagefs.available<15%")
	})
	t.Run("a floor above the free space", func(t *testing.T) {
		replaceFile(t, paths.Config, "reserve.floor = '10Gi'")
		assertFinding(t, "floor", doctor.Fail, "leaves no pull any room")
	})
	t.Run("a short delay", func(t *testing.T) {
		replaceFile(t, paths.Config, "notices.shutdown_time = 120")
		assertFinding(t, "shutdown", doctor.Fail, "delays a shutdown by 90 s")
	})
	t.Run("a longer delay that is held down", func(t *testing.T) {
		replaceFile(t, "/etc/systemd/logind.conf", "[Login]\nInhibitDelayMaxSec=5min\n")
		assertFinding(t, "shutdown", doctor.Fail, "now asks for 300 s")
	})
	t.Run("a stale CDI spec", func(t *testing.T) {
		replaceFile(t, node.CDISpec, "{")
		assertFinding(t, "driver", doctor.Warn, "the agent's CDI spec stands in")
		replaceFile(t, paths.GPUScan, "")
		assertFinding(t, "driver", doctor.Fail, "no CDI spec describes the GPUs.*nvidia-ctk cdi generate")
	})
	t.Run("a privileged GPU pod outside the class", func(t *testing.T) {
		pod := node.Pod("outsider", node.Stock, node.WithGPUs(node.Privileged(node.Container("main")), 1))
		pod.Spec.RuntimeClassName = nil
		n.RunPods(t, pod)
		assertFinding(t, "privileged-pods", doctor.Fail, "default/outsider.*runtimeClassName")
	})
	t.Run("a pod from the time of audit", func(t *testing.T) {
		enforcing := read(t, paths.Config)
		replaceFile(t, paths.Config, "fence.mode = 'audit'")
		installtest.Start(t, n, "audited")
		replaceFile(t, paths.Config, enforcing)
		installtest.Start(t, n, "fenced")
		assertFinding(t, "fence", doctor.Fail, "not theirs: default/audited [|]")
	})
	t.Run("kubelet's file has lost a pod", func(t *testing.T) {
		installtest.Start(t, n, "forgotten")
		assertFinding(t, "allocations", doctor.OK, "pods with GPUs: 1")
		replaceFile(t, node.DeviceCheckpoint, `{"Data": {"PodDeviceEntries": []}}`)
		assertFinding(t, "allocations", doctor.Fail, "PodResources gives pod default/forgotten GPU-")
		replaceFile(t, node.DeviceCheckpoint, `{"Data": {}}`)
		assertFinding(t, "allocations", doctor.Fail, "no Data.PodDeviceEntries")
	})
	t.Run("a kubelet past the gate", func(t *testing.T) {
		installed := read(t, node.BareKubeletConfig)
		bare, _, _ := strings.Cut(installed, "# BEGIN gpuguard")
		t.Run("at its next start", func(t *testing.T) {
			replaceFile(t, node.BareKubeletConfig, bare)
			assertFinding(t, "gate", doctor.Warn, "its files no longer say so")
		})
		replaceFile(t, node.BareKubeletConfig, bare, "kubelet")
		assertFinding(t, "gate", doctor.Fail, "kubelet does not use the gate")
		replaceFile(t, node.BareKubeletConfig, installed)
		assertFinding(t, "gate", doctor.Fail, "restart kubelet$")
	})
	assert.Empty(t, node.Must(t, node.Run, "find", "/dev", "/sys/fs/cgroup/", "-name", "*gpuguard-doctor*"))
	require.NoError(t, os.RemoveAll("/etc/cdi"))
}
