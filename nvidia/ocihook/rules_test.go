package ocihook

import (
	"slices"
	"testing"

	"github.com/cilium/ebpf/asm"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"
)

const (
	read  = unix.BPF_DEVCG_ACC_READ
	write = unix.BPF_DEVCG_ACC_WRITE
	mknod = unix.BPF_DEVCG_ACC_MKNOD
)

// deviceRequest is the kernel's struct bpf_cgroup_dev_ctx, as an array of its three fields.
type deviceRequest [3]uint32

func charRequest(major, minor, access uint32) deviceRequest {
	return deviceRequest{access<<16 | unix.BPF_DEVCG_DEV_CHAR, major, minor}
}

func blockRequest(major, minor, access uint32) deviceRequest {
	return deviceRequest{access<<16 | unix.BPF_DEVCG_DEV_BLOCK, major, minor}
}

// interpret runs a device program, and reports whether it allows the request. Loading the program
// into the kernel would need root. Only the instructions that compile emits are supported.
func interpret(t *testing.T, program asm.Instructions, request deviceRequest) bool {
	t.Helper()
	registers := map[asm.Register]int64{}
	for pc := 0; pc < len(program); pc++ {
		instruction := program[pc]
		switch instruction.OpCode {
		case asm.LoadMemOp(asm.Word):
			require.Equal(t, asm.R1, instruction.Src)
			registers[instruction.Dst] = int64(request[instruction.Offset/4])
		case asm.And.Op(asm.ImmSource):
			registers[instruction.Dst] &= instruction.Constant
		case asm.Mov.Op(asm.ImmSource):
			registers[instruction.Dst] = instruction.Constant
		case asm.JEq.Op(asm.ImmSource):
			if registers[instruction.Dst] == instruction.Constant {
				pc += int(instruction.Offset)
			}
		case asm.JNE.Op(asm.ImmSource):
			if registers[instruction.Dst] != instruction.Constant {
				pc += int(instruction.Offset)
			}
		case asm.Return().OpCode:
			require.Zero(t, instruction.Offset, "the kernel rejects a return that has an offset")
			require.Contains(t, registers, asm.R0, "the program returned without a verdict")
			return registers[asm.R0] == 1
		default:
			require.Failf(t, "unsupported instruction", "%v", instruction)
		}
	}
	require.Fail(t, "the program ran past its last instruction")
	return false
}

func TestCompile(t *testing.T) {
	type rules = []specs.LinuxDeviceCgroup
	allowAll := specs.LinuxDeviceCgroup{Allow: true, Type: "a", Access: "rwm"}
	denyAll := specs.LinuxDeviceCgroup{Access: "rwm"}
	gpuNodes := []*cdispecs.DeviceNode{{Major: 195, Minor: 1}}

	for name, tc := range map[string]struct {
		rules   rules
		allowed []deviceRequest
		denied  []deviceRequest
	}{
		"no rules deny everything": {
			denied: []deviceRequest{charRequest(1, 3, read), blockRequest(8, 0, mknod)},
		},
		"type, major and minor must all match": {
			rules:   rules{allowCharDevice(195, 0)},
			allowed: []deviceRequest{charRequest(195, 0, read|write)},
			denied:  []deviceRequest{blockRequest(195, 0, read), charRequest(196, 0, read), charRequest(195, 1, read)},
		},
		"missing and negative numbers are wildcards": {
			rules:   rules{{Allow: true, Type: "b", Access: "rwm"}, allowCharDevice(136, -1), allowCharDevice(-1, 7)},
			allowed: []deviceRequest{blockRequest(8, 1, read), charRequest(136, 9, read), charRequest(4, 7, read)},
			denied:  []deviceRequest{charRequest(8, 1, read)},
		},
		"an allow rule must list all requested access": {
			rules:   rules{{Allow: true, Access: "r"}},
			allowed: []deviceRequest{charRequest(1, 3, read)},
			denied:  []deviceRequest{charRequest(1, 3, read|write), charRequest(1, 3, write), charRequest(1, 3, mknod)},
		},
		"a deny rule matches any requested access": {
			rules:   rules{allowAll, {Access: "w"}},
			allowed: []deviceRequest{charRequest(1, 3, read), charRequest(1, 3, mknod)},
			denied:  []deviceRequest{charRequest(1, 3, write), charRequest(1, 3, read|write)},
		},
		"a later deny rule overrides an allow rule": {
			rules:  rules{allowCharDevice(195, 0), denyAll},
			denied: []deviceRequest{charRequest(195, 0, read)},
		},
		"a nested container gets the default devices and its own GPU": {
			rules: slices.Concat(rules{denyAll}, runcDefaultRules(), allowRules(gpuNodes)),
			allowed: []deviceRequest{
				charRequest(195, 1, read|write),
				charRequest(1, 3, read|write),
				charRequest(136, 4, read|write),
				blockRequest(8, 0, mknod),
			},
			denied: []deviceRequest{charRequest(195, 0, read), charRequest(1, 1, read), blockRequest(8, 0, read)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			program := compile(tc.rules)
			for _, request := range tc.allowed {
				assert.True(t, interpret(t, program, request), "request %#x should be allowed", request)
			}
			for _, request := range tc.denied {
				assert.False(t, interpret(t, program, request), "request %#x should be denied", request)
			}
		})
	}
}
