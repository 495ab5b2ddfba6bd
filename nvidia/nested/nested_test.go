package nested

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPrivileged(t *testing.T) {
	newSpec := func(allowAllDevices bool, sysfsAccess string, capabilities ...string) *specs.Spec {
		deviceRules := []specs.LinuxDeviceCgroup{{Allow: allowAllDevices, Access: "rwm"}}
		return &specs.Spec{
			Process: &specs.Process{Capabilities: &specs.LinuxCapabilities{Bounding: capabilities}},
			Mounts:  []specs.Mount{{Type: "sysfs", Options: []string{sysfsAccess}}},
			Linux:   &specs.Linux{Resources: &specs.LinuxResources{Devices: deviceRules}},
		}
	}
	assert.True(t, Privileged(newSpec(true, "rw", "CAP_SYS_ADMIN")))
	assert.True(t, Privileged(newSpec(false, "rw", "CAP_SYS_ADMIN")), "privileged_without_host_devices")
	assert.False(t, Privileged(newSpec(false, "ro", "CAP_SYS_ADMIN")), "unprivileged with an added capability")
	assert.False(t, Privileged(newSpec(false, "ro")))
}

func TestConfineCgroupsReplacesTheHostsCgroups(t *testing.T) {
	cgroupMount := specs.Mount{Destination: "/sys/fs/cgroup", Type: "cgroup"}
	volume := func(path, propagation string) specs.Mount {
		return specs.Mount{Destination: path, Type: "bind", Options: []string{"rbind", propagation}}
	}
	for name, tc := range map[string]struct {
		mounts    []specs.Mount
		wantTypes []string
	}{
		"unrelated volume": {
			mounts:    []specs.Mount{cgroupMount, volume("/sys/fs/cgroups", "rprivate")},
			wantTypes: []string{"cgroup", "bind"},
		},
		"volume on the cgroup mount point": {
			mounts:    []specs.Mount{volume("/sys/fs/cgroup/", "rshared")},
			wantTypes: []string{"cgroup"},
		},
		"volume on one controller": {
			mounts:    []specs.Mount{cgroupMount, volume("/sys/fs/cgroup/devices", "rprivate")},
			wantTypes: []string{"cgroup"},
		},
		"volume on /sys": {
			mounts:    []specs.Mount{cgroupMount, volume("/sys", "rprivate")},
			wantTypes: []string{"bind", "cgroup"},
		},
	} {
		spec := &specs.Spec{Mounts: tc.mounts, Linux: &specs.Linux{}}
		require.NoError(t, ConfineCgroups(spec, true))
		var types []string
		for _, mount := range spec.Mounts {
			types = append(types, mount.Type)
		}
		assert.Equal(t, tc.wantTypes, types, name)
		assert.Equal(t, []specs.LinuxNamespace{{Type: specs.CgroupNamespace}}, spec.Linux.Namespaces)
	}

	bidirectional := &specs.Spec{Mounts: []specs.Mount{cgroupMount, volume("/sys", "rshared")}, Linux: &specs.Linux{}}
	require.ErrorContains(t, ConfineCgroups(bidirectional, false), "the Bidirectional volume on /sys")
}
