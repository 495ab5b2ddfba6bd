package nvidia

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestAuditFindingReportsVisibleDevicesOutsideTheGrant(t *testing.T) {
	host := inventory.Host{GPUs: []inventory.GPU{{UUID: "GPU-a", BusID: "a"}, {UUID: "GPU-b", BusID: "b", Minor: 1}}}
	granted := allocation.DeviceSet{GPUs: host.GPUs[:1]}
	const nvidiaRuntime = "/usr/bin/nvidia-container-runtime"
	for _, c := range []struct{ runtime, visibleDevices, want string }{
		{nvidiaRuntime, "all", `the fence would not honour NVIDIA_VISIBLE_DEVICES="all"`},
		{nvidiaRuntime, "1,\n", `the fence would not honour NVIDIA_VISIBLE_DEVICES="1,\n"`},
		{nvidiaRuntime, "GPU-a", ""},
		{nvidiaRuntime, "void", ""},
		{"runc", "all", ""},
	} {
		spec := &specs.Spec{
			Process: &specs.Process{Env: []string{"NVIDIA_VISIBLE_DEVICES=" + c.visibleDevices}},
			Linux:   &specs.Linux{},
		}
		policy := devicefilter.For(host, granted.GPUs, nil)
		assert.Equal(t, c.want, auditFinding(CreateOptions{Spec: spec, Runtime: c.runtime}, host, granted, policy))
	}
}
