package nested

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPrivileged(t *testing.T) {
	spec := func(allowAll bool, sysfs string, capabilities ...string) *specs.Spec {
		return &specs.Spec{
			Process: &specs.Process{Capabilities: &specs.LinuxCapabilities{Bounding: capabilities}},
			Mounts:  []specs.Mount{{Type: "sysfs", Options: []string{sysfs}}},
			Linux:   &specs.Linux{Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: allowAll, Access: "rwm"}}}},
		}
	}
	assert.True(t, Privileged(spec(true, "rw", "CAP_SYS_ADMIN")))
	assert.True(t, Privileged(spec(false, "rw", "CAP_SYS_ADMIN")), "privileged_without_host_devices")
	assert.False(t, Privileged(spec(false, "ro", "CAP_SYS_ADMIN")), "an added capability")
	assert.False(t, Privileged(spec(false, "ro")))
}

func TestConfineReplacesTheHostsCgroups(t *testing.T) {
	own := specs.Mount{Destination: "/sys/fs/cgroup", Type: "cgroup"}
	volume := func(path, propagation string) specs.Mount {
		return specs.Mount{Destination: path, Type: "bind", Options: []string{"rbind", propagation}}
	}
	for name, c := range map[string]struct {
		mounts []specs.Mount
		want   []string
	}{
		"none":            {[]specs.Mount{own, volume("/sys/fs/cgroups", "rprivate")}, []string{"cgroup", "bind"}},
		"the mount point": {[]specs.Mount{volume("/sys/fs/cgroup/", "rshared")}, []string{"cgroup"}},
		"one controller":  {[]specs.Mount{own, volume("/sys/fs/cgroup/devices", "rprivate")}, []string{"cgroup"}},
		"all of /sys":     {[]specs.Mount{own, volume("/sys", "rprivate")}, []string{"bind", "cgroup"}},
	} {
		spec := &specs.Spec{Mounts: c.mounts, Linux: &specs.Linux{}}
		require.NoError(t, ConfineCgroups(spec, true))
		var types []string
		for _, m := range spec.Mounts {
			types = append(types, m.Type)
		}
		assert.Equal(t, c.want, types, name)
		assert.Equal(t, []specs.LinuxNamespace{{Type: specs.CgroupNamespace}}, spec.Linux.Namespaces)
	}
	shared := &specs.Spec{Mounts: []specs.Mount{own, volume("/sys", "rshared")}, Linux: &specs.Linux{}}
	require.ErrorContains(t, ConfineCgroups(shared, false), "the Bidirectional volume on /sys")
}
