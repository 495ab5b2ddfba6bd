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

// AllocateResponse is what a device plugin told kubelet to add to a container. The container's spec
// cannot be trusted for this, because the pod itself can set the same variables, annotations and mounts.
type AllocateResponse struct {
	Env         map[string]string
	Annotations map[string]string
	// Mounts maps paths in the container to paths on the host.
	Mounts     map[string]string
	CDIDevices []string
}

// The field numbers of ContainerAllocateResponse in the device plugin API. The message is decoded
// by hand, because its Go package would link gRPC into the shim.
const (
	envField         protowire.Number = 1
	mountsField      protowire.Number = 2
	annotationsField protowire.Number = 4
	cdiDevicesField  protowire.Number = 5
)

// merge decodes a ContainerAllocateResponse and adds its content to the response.
func (a *AllocateResponse) merge(encoded []byte) error {
	if a.Env == nil {
		a.Env = map[string]string{}
		a.Annotations = map[string]string{}
		a.Mounts = map[string]string{}
	}
	fields, err := bytesFields(encoded)
	if err != nil {
		return err
	}

	for _, field := range []protowire.Number{envField, mountsField, annotationsField, cdiDevicesField} {
		for _, message := range fields[field] {
			key, value, err := stringPair(message)
			if err != nil {
				return err
			}
			switch field {
			case envField:
				a.Env[key] = value
			case mountsField:
				a.Mounts[key] = value
			case annotationsField:
				a.Annotations[key] = value
			default: // cdiDevicesField
				a.CDIDevices = append(a.CDIDevices, key)
			}
		}
	}
	slices.Sort(a.CDIDevices)
	return nil
}

// stringPair returns the string fields 1 and 2 of a protobuf message. They are the key and value of
// a map entry, or the container path and host path of a mount. A CDI device has only its name.
func stringPair(message []byte) (first, second string, err error) {
	fields, err := bytesFields(message)
	if err != nil {
		return "", "", err
	}
	return lastString(fields[1]), lastString(fields[2]), nil
}

// lastString returns the last of a field's values, or "" if there are none. In protobuf,
// the last value wins if a message has the same field more than once.
func lastString(values [][]byte) string {
	if len(values) == 0 {
		return ""
	}
	return string(values[len(values)-1])
}

// bytesFields returns the strings and nested messages in a protobuf message, by field number.
func bytesFields(message []byte) (map[protowire.Number][][]byte, error) {
	fields := map[protowire.Number][][]byte{}
	for len(message) > 0 {
		field, wireType, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil, protowire.ParseError(length)
		}
		if wireType == protowire.BytesType {
			_, _, tagLength := protowire.ConsumeTag(message)
			value, _ := protowire.ConsumeBytes(message[tagLength:])
			fields[field] = append(fields[field], value)
		}
		message = message[length:]
	}
	return fields, nil
}

// AllocateResponseFromSpec builds a response from the environment variables and mounts of a spec.
// The spec must come from a trusted source.
func AllocateResponseFromSpec(spec *specs.Spec) AllocateResponse {
	response := AllocateResponse{Env: map[string]string{}, Mounts: map[string]string{}}
	for _, entry := range spec.Process.Env {
		name, value, _ := strings.Cut(entry, "=")
		response.Env[name] = value
	}
	for _, mount := range spec.Mounts {
		response.Mounts[mount.Destination] = mount.Source
	}
	return response
}

// channelRequest matches the ID of an IMEX channel in a CDI device name or in a mount path.
var channelRequest = regexp.MustCompile(`(?:/imex-channel=|^/var/run/nvidia-container-devices/imex/)(\d+)`)

// channels returns the sorted IDs of the IMEX channels in the response. NVIDIA's device plugin can
// be configured to add channels to every allocation. Depending on its device list strategy, it names
// them in an environment variable, in CDI devices, in mounts or in annotations.
func (a AllocateResponse) channels() (ids []uint32) {
	candidates := strings.Split(a.Env["NVIDIA_IMEX_CHANNELS"], ",")
	mountPaths := slices.Collect(maps.Keys(a.Mounts))
	annotationValues := slices.Collect(maps.Values(a.Annotations))
	for _, request := range slices.Concat(a.CDIDevices, mountPaths, annotationValues) {
		for _, match := range channelRequest.FindAllStringSubmatch(request, -1) {
			candidates = append(candidates, match[1])
		}
	}

	for _, candidate := range candidates {
		id, err := strconv.ParseUint(strings.TrimSpace(candidate), 10, 32)
		if err == nil {
			ids = append(ids, uint32(id))
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// MPS has the host directories through which CUDA clients reach the daemon of NVIDIA's
// Multi-Process Service. It is the zero value for a GPU that is not shared through MPS.
type MPS struct {
	PipeDir         string
	SharedMemoryDir string
}

const (
	// mpsVariable is the environment variable that names the directory of the MPS daemon's pipes.
	mpsVariable = "CUDA_MPS_PIPE_DIRECTORY"
	// DefaultMPSPipeDir is where CUDA looks for the pipes if that variable is not set.
	DefaultMPSPipeDir = "/tmp/nvidia-mps"
)

func (a AllocateResponse) mps() MPS {
	containerDir := cmp.Or(a.Env[mpsVariable], DefaultMPSPipeDir)
	hostDir := a.Mounts[containerDir]
	if hostDir == "" {
		return MPS{}
	}
	return MPS{PipeDir: hostDir, SharedMemoryDir: a.Mounts["/dev/shm"]}
}
