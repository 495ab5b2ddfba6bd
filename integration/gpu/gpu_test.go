//go:build gpu

package gpu

import (
	"crypto/rand"
	"encoding/json"
	"errors"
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

// cgroupVariable makes this program join a cgroup and print its [sight].
const cgroupVariable = "GPUGUARD_TEST_CGROUP"

// sight is what the driver's libraries show a process.
type sight struct {
	NVML []string
	CUDA int
	// Faults is what the libraries said in place of showing a GPU.
	Faults []string
}

func TestMain(m *testing.M) {
	dir := os.Getenv(cgroupVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(look())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func look() (seen sight) {
	var err error
	if seen.CUDA, err = cudaDevices(); err != nil {
		seen.Faults = append(seen.Faults, err.Error())
	}
	if status := gonvml.Init(); status != gonvml.SUCCESS {
		seen.Faults = append(seen.Faults, "NVML: "+status.Error())
		return seen
	}
	count, _ := gonvml.DeviceGetCount()
	for index := range count {
		device, status := gonvml.DeviceGetHandleByIndex(index)
		if status != gonvml.SUCCESS {
			seen.Faults = append(seen.Faults, fmt.Sprintf("NVML counts a GPU %d: %v", index, status))
			continue
		}
		uuid, _ := device.GetUUID()
		seen.NVML = append(seen.NVML, uuid)
	}
	return seen
}

func smi(t *testing.T, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "nvidia-smi", args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// survey finds the GPUs as the shim and the agent do.
func survey(t *testing.T) (inventory.Host, inventory.ScanReport) {
	t.Helper()
	roots := config.Default().Fence.DriverRoots
	index := slices.IndexFunc(roots, func(root string) bool { _, err := nvml.FindLibrary(root); return err == nil })
	require.NotEqual(t, -1, index, "no driver under %q", roots)
	report, err := nvml.Scan(roots[index])
	require.NoError(t, err)
	host, err := inventory.System().ReadHost()
	require.NoError(t, err)
	host.GPUs = report.FillUUIDs(host.GPUs)
	require.NotEmpty(t, host.GPUs)
	return host, report
}

// reachable leaves out the GPUs that a container around this test is itself denied.
func reachable(host inventory.Host, report inventory.ScanReport) []inventory.GPU {
	return slices.DeleteFunc(slices.Clone(host.GPUs), func(gpu inventory.GPU) bool {
		return !slices.ContainsFunc(report.GPUs, func(known inventory.ScannedGPU) bool { return known.UUID == gpu.UUID })
	})
}

func TestTheInventoryEqualsNvidiaSmi(t *testing.T) {
	host, report := survey(t)
	t.Logf("driver %s under %s; %+v", report.DriverVersion, report.DriverRoot, host)
	assert.Empty(t, report.Errors)
	var uuids, places, wantedPlaces []string
	gpus := reachable(host, report)
	for _, gpu := range gpus {
		if uuids = append(uuids, gpu.UUID); !gpu.IsMIG() {
			places = append(places, gpu.UUID+" "+gpu.BusID)
		}
	}
	for line := range strings.Lines(smi(t, "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader")) {
		uuid, busID, _ := strings.Cut(strings.TrimSpace(line), ", ")
		wantedPlaces = append(wantedPlaces, uuid+" "+strings.ToLower(strings.TrimPrefix(busID, "0000")))
	}
	assert.Equal(t, wantedPlaces, places)
	assert.ElementsMatch(t, regexp.MustCompile(`(?:GPU|MIG)-[\w/-]+`).FindAllString(smi(t, "-L"), -1), uuids)

	driver := inject.ScannedDriver(report.Spec, "/proc/self/exe")
	require.True(t, driver.Found())
	assert.NoError(t, driver.Check(gpus), "the agent's CDI spec")
}

// newGroup makes a cgroup below this process's own.
func newGroup(t *testing.T) cgroup.Group {
	t.Helper()
	legacy, own, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	require.NoError(t, err)
	mountpoint := cgroup.Mountpoint
	if !cgroup.Unified() {
		mountpoint, own = mountpoint+"/devices", legacy["devices"]
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(mountpoint))
	require.NoError(t, err)
	require.NotEmpty(t, mounts)
	dir := filepath.Join(mountpoint, strings.TrimPrefix(own, mounts[0].Root), "gpuguard-test-"+rand.Text())
	require.NoError(t, os.Mkdir(dir, 0o755), "this test needs root and writable cgroups")
	t.Cleanup(func() {
		assert.Eventually(t, func() bool { return os.Remove(dir) == nil }, time.Minute, 50*time.Millisecond)
	})
	return cgroup.Group{Path: dir, Unified: cgroup.Unified()}
}

func lookFrom(t *testing.T, policy devicefilter.Policy) (seen sight) {
	t.Helper()
	group := newGroup(t)
	require.NoError(t, policy.Apply(group))
	command := exec.CommandContext(t.Context(), "/proc/self/exe")
	command.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "CUDA_VISIBLE_DEVICES=") })
	command.Env, command.Stderr = append(command.Env, cgroupVariable+"="+group.Path), os.Stderr
	output, err := command.Output()
	require.NoError(t, errors.Join(err, json.Unmarshal(output, &seen)))
	t.Logf("%+v", seen)
	return seen
}

func TestAFencedProcessGetsNoGPU(t *testing.T) {
	host, _ := survey(t)
	seen := lookFrom(t, devicefilter.For(host, nil, nil))
	assert.Empty(t, seen.NVML)
	assert.Zero(t, seen.CUDA)
}

func TestAGrantedProcessGetsItsOwn(t *testing.T) {
	host, report := survey(t)
	gpus := inventory.Usable(reachable(host, report))
	require.NotEmpty(t, gpus)
	for _, gpu := range gpus {
		// NVML shows a slice under its parent, which comes first.
		parent := host.GPUs[slices.IndexFunc(host.GPUs, func(other inventory.GPU) bool { return other.BusID == gpu.BusID })]
		assert.Equal(t, sight{NVML: []string{parent.UUID}, CUDA: 1}, lookFrom(t, devicefilter.For(host, []inventory.GPU{gpu}, nil)), gpu.UUID)
	}
}
