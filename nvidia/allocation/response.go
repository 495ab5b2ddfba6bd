package allocation

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/encoding/protowire"
)

// AllocateResponse is what a device plugin had kubelet add to a container. In the spec
// the same things may come from the pod itself, and so prove nothing.
type AllocateResponse struct {
	Env, Annotations map[string]string
	// Mounts maps paths in the container to paths on the host.
	Mounts     map[string]string
	CDIDevices []string
}

// The fields of the device plugin API's ContainerAllocateResponse, whose Go
// package would bring gRPC into the shim.
const (
	envField         protowire.Number = 1
	mountsField      protowire.Number = 2
	annotationsField protowire.Number = 4
	cdiDevicesField  protowire.Number = 5
)

// merge adds a ContainerAllocateResponse. Each field of interest is a message
// whose first two fields are strings.
func (a *AllocateResponse) merge(response []byte) error {
	if a.Env == nil {
		a.Env, a.Annotations, a.Mounts = map[string]string{}, map[string]string{}, map[string]string{}
	}
	fields, err := bytesFields(response)
	for field, into := range map[protowire.Number]func(first, second string){
		envField:         func(name, value string) { a.Env[name] = value },
		mountsField:      func(container, host string) { a.Mounts[container] = host },
		annotationsField: func(key, value string) { a.Annotations[key] = value },
		cdiDevicesField:  func(name, _ string) { a.CDIDevices = append(a.CDIDevices, name) },
	} {
		for _, message := range fields[field] {
			pair, pairErr := bytesFields(message)
			into(lastString(pair[1]), lastString(pair[2]))
			err = cmp.Or(err, pairErr)
		}
	}
	slices.Sort(a.CDIDevices)
	return err
}

// lastString returns the value that counts where a message has a field more than once.
func lastString(values [][]byte) string {
	if len(values) == 0 {
		return ""
	}
	return string(values[len(values)-1])
}

// bytesFields returns the strings and messages in a protobuf message.
func bytesFields(message []byte) (map[protowire.Number][][]byte, error) {
	fields := map[protowire.Number][][]byte{}
	for len(message) > 0 {
		field, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil, protowire.ParseError(length)
		}
		if kind == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tagLength:])
			fields[field] = append(fields[field], value)
		}
		message = message[length:]
	}
	return fields, nil
}

// AllocateResponseFromSpec takes the variables and mounts of a spec whose maker is trusted.
func AllocateResponseFromSpec(spec *specs.Spec) AllocateResponse {
	answer := AllocateResponse{Env: map[string]string{}, Mounts: map[string]string{}}
	for _, entry := range spec.Process.Env {
		name, value, _ := strings.Cut(entry, "=")
		answer.Env[name] = value
	}
	for _, mount := range spec.Mounts {
		answer.Mounts[mount.Destination] = mount.Source
	}
	return answer
}

// channelRequest matches an IMEX channel as a CDI name, and as a mount.
var channelRequest = regexp.MustCompile(`(?:/imex-channel=|^/var/run/nvidia-container-devices/imex/)(\d+)`)

// channels returns the IMEX channels that NVIDIA's plugin adds to every
// allocation where it is set up to, in the form of any list strategy.
func (a AllocateResponse) channels() (ids []uint32) {
	texts := strings.Split(a.Env["NVIDIA_IMEX_CHANNELS"], ",")
	for _, request := range slices.Concat(a.CDIDevices, slices.Collect(maps.Keys(a.Mounts)), slices.Collect(maps.Values(a.Annotations))) {
		for _, match := range channelRequest.FindAllStringSubmatch(request, -1) {
			texts = append(texts, match[1])
		}
	}
	for _, text := range texts {
		if id, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// MPS is the host's directories through which clients reach the MPS daemon that
// shares a GPU. It is zero for a GPU that is not shared in that way.
type MPS struct{ PipeDir, SharedMemoryDir string }

// CUDA looks for the daemon's pipes where mpsVariable says, or else in DefaultMPSPipeDir.
const (
	mpsVariable       = "CUDA_MPS_PIPE_DIRECTORY"
	DefaultMPSPipeDir = "/tmp/nvidia-mps"
)

func (a AllocateResponse) mps() MPS {
	if pipes := a.Mounts[cmp.Or(a.Env[mpsVariable], DefaultMPSPipeDir)]; pipes != "" {
		return MPS{PipeDir: pipes, SharedMemoryDir: a.Mounts["/dev/shm"]}
	}
	return MPS{}
}
