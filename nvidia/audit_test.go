package nvidia

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/gpuguard/gpuguard/nvidia/allocation"
	"github.com/gpuguard/gpuguard/nvidia/devicefilter"
	"github.com/gpuguard/gpuguard/nvidia/inventory"
)

func TestFindingsOnTheVariable(t *testing.T) {
	host := inventory.Host{GPUs: []inventory.GPU{{UUID: "GPU-a", BusID: "a"}, {UUID: "GPU-b", BusID: "b", Minor: 1}}}
	share := allocation.DeviceSet{GPUs: host.GPUs[:1]}
	const nvidias = "/usr/bin/nvidia-container-runtime"
	for _, c := range []struct{ runtime, list, want string }{
		{nvidias, "all", `the fence would not honour NVIDIA_VISIBLE_DEVICES="all"`},
		{nvidias, "1,\n", `the fence would not honour NVIDIA_VISIBLE_DEVICES="1,\n"`},
		{nvidias, "GPU-a", ""},
		{nvidias, "void", ""},
		{"runc", "all", ""},
	} {
		spec := &specs.Spec{Process: &specs.Process{Env: []string{"NVIDIA_VISIBLE_DEVICES=" + c.list}}, Linux: &specs.Linux{}}
		assert.Equal(t, c.want, auditFinding(CreateOptions{Spec: spec, Runtime: c.runtime}, host, share, devicefilter.For(host, share.GPUs, nil)))
	}
}
