//go:build gpu

package gpu

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuguard/gpuguard/internal/cgroup"
	"github.com/gpuguard/gpuguard/internal/config"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inject"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
	"github.com/gpuguard/gpuguard/nvidia/nvml"
)

// cgroupVariable is an environment variable that names a cgroup directory. When it is set, this program runs
// no tests. It joins that cgroup and prints its [visibleGPUs] as JSON.
const cgroupVariable = "GPUGUARD_TEST_CGROUP"

// visibleGPUs is what the driver's libraries report to a process.
type visibleGPUs struct {
	// NVML has the UUIDs of the GPUs that NVML lists.
	NVML []string
	// CUDA is the number of devices that CUDA counts.
	CUDA int
	// Errors has the errors that the libraries returned.
	Errors []string
}

func TestMain(m *testing.M) {
	cgroupDir := os.Getenv(cgroupVariable)
	if cgroupDir == "" {
		os.Exit(m.Run())
	}
	if err := printVisibleGPUs(cgroupDir); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// printVisibleGPUs moves this process into a cgroup, and prints the GPUs that are visible from there.
func printVisibleGPUs(cgroupDir string) error {
	// The PID 0 means the process that writes it.
	if err := os.WriteFile(filepath.Join(cgroupDir, "cgroup.procs"), []byte("0"), 0); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(queryDriver())
}

// queryDriver lists the GPUs that CUDA and NVML report to this process.
func queryDriver() visibleGPUs {
	var visible visibleGPUs
	cudaCount, err := cudaDeviceCount()
	if err != nil {
		visible.Errors = append(visible.Errors, err.Error())
	}
	visible.CUDA = cudaCount

	if status := gonvml.Init(); status != gonvml.SUCCESS {
		visible.Errors = append(visible.Errors, "NVML: "+status.Error())
		return visible
	}
	count, _ := gonvml.DeviceGetCount()
	for index := range count {
		device, status := gonvml.DeviceGetHandleByIndex(index)
		if status != gonvml.SUCCESS {
			message := fmt.Sprintf("NVML counts GPU %d, but returns no handle for it: %v", index, status)
			visible.Errors = append(visible.Errors, message)
			continue
		}
		uuid, _ := device.GetUUID()
		visible.NVML = append(visible.NVML, uuid)
	}
	return visible
}

func nvidiaSMI(t *testing.T, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "nvidia-smi", args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// discoverGPUs finds the host's GPUs in the same way as the shim and the agent.
func discoverGPUs(t *testing.T) (inventory.Host, inventory.ScanReport) {
	t.Helper()
	roots := config.Default().Fence.DriverRoots
	index := slices.IndexFunc(roots, func(root string) bool {
		_, err := nvml.FindLibrary(root)
		return err == nil
	})
	require.NotEqual(t, -1, index, "no driver under %q", roots)

	report, err := nvml.Scan(roots[index])
	require.NoError(t, err)
	host, err := inventory.SystemSources().ReadHost()
	require.NoError(t, err)
	host.GPUs = report.FillUUIDs(host.GPUs)
	require.NotEmpty(t, host.GPUs)
	return host, report
}

// accessibleGPUs returns the host's GPUs that the NVML scan found too. If this test runs in a container,
// that leaves out the GPUs which the container is not allowed to use.
func accessibleGPUs(host inventory.Host, report inventory.ScanReport) []inventory.GPU {
	var gpus []inventory.GPU
	for _, gpu := range host.GPUs {
		sameUUID := func(scanned inventory.ScannedGPU) bool { return scanned.UUID == gpu.UUID }
		if slices.ContainsFunc(report.GPUs, sameUUID) {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

func TestTheInventoryEqualsNvidiaSmi(t *testing.T) {
	host, report := discoverGPUs(t)
	t.Logf("driver %s under %s; %+v", report.DriverVersion, report.DriverRoot, host)
	assert.Empty(t, report.Errors)

	// An address is the UUID of a whole GPU, followed by its PCI bus ID.
	var uuids, addresses, wantAddresses []string
	gpus := accessibleGPUs(host, report)
	for _, gpu := range gpus {
		uuids = append(uuids, gpu.UUID)
		if !gpu.IsMIG() {
			addresses = append(addresses, gpu.UUID+" "+gpu.BusID)
		}
	}
	for line := range strings.Lines(nvidiaSMI(t, "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader")) {
		uuid, busID, _ := strings.Cut(strings.TrimSpace(line), ", ")
		// nvidia-smi prints the ID in upper case, and its PCI domain with eight digits. The kernel uses four.
		busID = strings.ToLower(strings.TrimPrefix(busID, "0000"))
		wantAddresses = append(wantAddresses, uuid+" "+busID)
	}
	assert.Equal(t, wantAddresses, addresses)
	wantUUIDs := regexp.MustCompile(`(?:GPU|MIG)-[\w/-]+`).FindAllString(nvidiaSMI(t, "-L"), -1)
	assert.ElementsMatch(t, wantUUIDs, uuids)

	driver := inject.ScannedDriver(report.Spec, "/proc/self/exe")
	require.True(t, driver.Found())
	assert.NoError(t, driver.Check(gpus), "the CDI spec that the agent generates")
}

// newChildCgroup creates a cgroup below the cgroup of this process, and removes it when the test ends.
func newChildCgroup(t *testing.T) cgroup.Group {
	t.Helper()
	v1Paths, ownPath, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	require.NoError(t, err)
	mountpoint := cgroup.Mountpoint
	if !cgroup.Unified() {
		mountpoint += "/devices"
		ownPath = v1Paths["devices"]
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(mountpoint))
	require.NoError(t, err)
	require.NotEmpty(t, mounts)

	dir := filepath.Join(mountpoint, strings.TrimPrefix(ownPath, mounts[0].Root), "gpuguard-test-"+rand.Text())
	require.NoError(t, os.Mkdir(dir, 0o755), "this test needs root and writable cgroups")
	t.Cleanup(func() {
		assert.Eventually(t, func() bool { return os.Remove(dir) == nil }, time.Minute, 50*time.Millisecond)
	})
	return cgroup.Group{Path: dir, Unified: cgroup.Unified()}
}

// gpusVisibleUnder applies the policy to a new cgroup, and returns the GPUs that a process in that cgroup sees.
func gpusVisibleUnder(t *testing.T, policy devicefilter.Policy) visibleGPUs {
	t.Helper()
	group := newChildCgroup(t)
	require.NoError(t, policy.Apply(group))

	command := exec.CommandContext(t.Context(), "/proc/self/exe")
	command.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "CUDA_VISIBLE_DEVICES=")
	})
	command.Env = append(command.Env, cgroupVariable+"="+group.Path)
	command.Stderr = os.Stderr
	output, err := command.Output()
	require.NoError(t, err)

	var visible visibleGPUs
	require.NoError(t, json.Unmarshal(output, &visible))
	t.Logf("%+v", visible)
	return visible
}

func TestAFencedProcessGetsNoGPU(t *testing.T) {
	host, _ := discoverGPUs(t)
	visible := gpusVisibleUnder(t, devicefilter.For(host, nil, nil))
	assert.Empty(t, visible.NVML)
	assert.Zero(t, visible.CUDA)
}

func TestAGrantedProcessGetsItsOwn(t *testing.T) {
	host, report := discoverGPUs(t)
	gpus := inventory.Usable(accessibleGPUs(host, report))
	require.NotEmpty(t, gpus)
	for _, gpu := range gpus {
		// For a MIG device, NVML lists the parent GPU. The parent is the first entry of host.GPUs with the same bus ID.
		parentIndex := slices.IndexFunc(host.GPUs, func(other inventory.GPU) bool { return other.BusID == gpu.BusID })
		want := visibleGPUs{NVML: []string{host.GPUs[parentIndex].UUID}, CUDA: 1}
		policy := devicefilter.For(host, []inventory.GPU{gpu}, nil)
		assert.Equal(t, want, gpusVisibleUnder(t, policy), gpu.UUID)
	}
}
