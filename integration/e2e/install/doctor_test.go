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

// installAndSetUp calls [installPackage], creates the RuntimeClass, runs "gpuguard install", and waits until the
// node is healthy.
func installAndSetUp(t *testing.T) *node.Node {
	t.Helper()
	n := installPackage(t)
	createRuntimeClass(t)
	node.Must(t, gpuguard, "install", "--restart")
	require.NoError(t, n.WaitKubelet(t.Context()))
	installtest.RequireHealthy(t, installtest.Program)
	return n
}

// assertFinding runs "gpuguard doctor" and checks the finding of one check. The pattern is a regular expression that
// must match "DETAIL | FIX".
func assertFinding(t *testing.T, check string, status doctor.Status, pattern string) {
	t.Helper()
	finding := installtest.Doctor(t, installtest.Program)[check]
	assert.Equal(t, status, finding.Status, finding.Detail)
	assert.Regexp(t, pattern, finding.Detail+" | "+finding.Fix)
}

func TestDoctorFindsEachProblem(t *testing.T) {
	n := installAndSetUp(t)
	assertFinding(t, "fence", doctor.OK, "the kernel refuses a foreign GPU")

	originalConfig, gpuguardBlock, _ := strings.Cut(readFile(t, node.ContainerdConfigFile), "# BEGIN gpuguard")
	fakeShimDir := t.TempDir()
	node.Must(t, node.Run, "cp", node.Tool(t, "bin/containerd-shim-runc-v2"), fakeShimDir+"/containerd-shim-gpuguard-v2")
	node.Must(t, node.Run, "cp", "/usr/bin/gpuguard-hook", fakeShimDir)

	// Each case replaces old with new in gpuguard's block of containerd's config file.
	brokenHandlers := map[string]struct {
		old   string
		new   string
		check string
		want  string
	}{
		"handler uses the stock shim": {
			old:   "runtime_path",
			new:   "#",
			check: "handler",
			want:  "runs containerd's runc shim.*runtime_path",
		},
		"shim is missing": {
			old:   "/usr/bin/",
			new:   "/gone/",
			check: "handler",
			want:  "the shim cannot run.*install the package again",
		},
		"shim is another program": {
			old:   "/usr/bin",
			new:   fakeShimDir,
			check: "handler",
			want:  "another program under the shim's name",
		},
		"no pod annotations": {
			old:   "pod_annotations",
			new:   "#",
			check: "annotations",
			want:  `give it pod_annotations = \["gpuguard.io/\*"\]`,
		},
		"no container annotations": {
			old:   "container_annotations",
			new:   "#",
			check: "annotations",
			want:  "give it container_annotations",
		},
		"wrong cgroup driver": {
			old:   "SystemdCgroup = false",
			new:   "SystemdCgroup = true",
			check: "cgroups",
			want:  "uses the cgroupfs cgroup driver.*SystemdCgroup = false",
		},
	}
	for name, tc := range brokenHandlers {
		t.Run(name, func(t *testing.T) {
			brokenBlock := strings.Replace(gpuguardBlock, tc.old, tc.new, 1)
			replaceFile(t, node.ContainerdConfigFile, originalConfig+"# BEGIN gpuguard"+brokenBlock, "containerd")
			assertFinding(t, tc.check, doctor.Fail, tc.want)
		})
	}

	t.Run("unknown config key", func(t *testing.T) {
		replaceFile(t, paths.Config, "[fence]\nmod = 'off'\n")
		assertFinding(t, "settings", doctor.Fail, `line 2: unknown key "fence.mod"`)
	})
	t.Run("reserve.floor below the eviction threshold", func(t *testing.T) {
		replaceFile(t, paths.Config, "reserve.floor = '10MB'")
		assertFinding(t, "floor", doctor.Fail, "below kubelet's imagefs.available<15%")
	})
	t.Run("reserve.floor above the free space", func(t *testing.T) {
		replaceFile(t, paths.Config, "reserve.floor = '10Gi'")
		assertFinding(t, "floor", doctor.Fail, "leaves no space for pulls")
	})
	t.Run("logind delay shorter than shutdown_time", func(t *testing.T) {
		replaceFile(t, paths.Config, "notices.shutdown_time = 120")
		assertFinding(t, "shutdown", doctor.Fail, "delays a shutdown by 90 s")
	})
	t.Run("gpuguard's drop-in overrides a longer logind delay", func(t *testing.T) {
		replaceFile(t, "/etc/systemd/logind.conf", "[Login]\nInhibitDelayMaxSec=5min\n")
		assertFinding(t, "shutdown", doctor.Fail, "now asks for 300 s")
	})
	t.Run("broken CDI spec", func(t *testing.T) {
		replaceFile(t, node.CDISpec, "{")
		assertFinding(t, "driver", doctor.Warn, "the agent's CDI spec is used instead")
		replaceFile(t, paths.GPUScan, "")
		assertFinding(t, "driver", doctor.Fail, "no CDI spec describes the GPUs.*nvidia-ctk cdi generate")
	})
	t.Run("privileged GPU pod outside the RuntimeClass", func(t *testing.T) {
		pod := node.Pod("outsider", node.Stock, node.WithGPUs(node.Privileged(node.Container("main")), 1))
		pod.Spec.RuntimeClassName = nil
		n.RunPods(t, pod)
		assertFinding(t, "privileged-pods", doctor.Fail, "default/outsider.*runtimeClassName")
	})
	t.Run("pod that started in audit mode", func(t *testing.T) {
		enforcingConfig := readFile(t, paths.Config)
		replaceFile(t, paths.Config, "fence.mode = 'audit'")
		installtest.StartWorkload(t, n, "audited")
		replaceFile(t, paths.Config, enforcingConfig)
		installtest.StartWorkload(t, n, "fenced")
		assertFinding(t, "fence", doctor.Fail, "not theirs: default/audited [|]")
	})
	t.Run("pod missing from kubelet's device checkpoint", func(t *testing.T) {
		installtest.StartWorkload(t, n, "forgotten")
		assertFinding(t, "allocations", doctor.OK, "pods with GPUs: 1")
		replaceFile(t, node.DeviceCheckpoint, `{"Data": {"PodDeviceEntries": []}}`)
		assertFinding(t, "allocations", doctor.Fail, "PodResources gives pod default/forgotten GPU-")
		replaceFile(t, node.DeviceCheckpoint, `{"Data": {}}`)
		assertFinding(t, "allocations", doctor.Fail, "no Data.PodDeviceEntries")
	})
	t.Run("kubelet bypasses the gate", func(t *testing.T) {
		withGate := readFile(t, node.BareKubeletConfig)
		withoutGate, _, _ := strings.Cut(withGate, "# BEGIN gpuguard")
		t.Run("at its next start", func(t *testing.T) {
			replaceFile(t, node.BareKubeletConfig, withoutGate)
			assertFinding(t, "gate", doctor.Warn, "its files no longer say so")
		})
		replaceFile(t, node.BareKubeletConfig, withoutGate, "kubelet")
		assertFinding(t, "gate", doctor.Fail, "kubelet does not use the gate")
		replaceFile(t, node.BareKubeletConfig, withGate)
		assertFinding(t, "gate", doctor.Fail, "restart kubelet$")
	})

	leftovers := node.Must(t, node.Run, "find", "/dev", "/sys/fs/cgroup/", "-name", "*gpuguard-doctor*")
	assert.Empty(t, leftovers, "the doctor must remove its device nodes and cgroups")
	require.NoError(t, os.RemoveAll("/etc/cdi"))
}
