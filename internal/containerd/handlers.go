package containerd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuguard/gpuguard/internal/paths"
)

const (
	// HandlerName is that of gpuguard's handler and its RuntimeClass.
	HandlerName = "gpuguard"
	// RuncType is the runtime type of containerd's own shim, which the handler keeps.
	RuncType = "io.containerd.runc.v2"

	gpuguardType = "io.containerd.gpuguard.v2"
)

// The patterns of the annotations that a handler must pass on to the shim.
var (
	PodAnnotations       = []string{"gpuguard.io/*"}
	ContainerAnnotations = []string{"io.kubernetes.pod.*", "io.kubernetes.container.*"}
)

// Handler is a runtime of CRI, in containerd's file and in its status.
type Handler struct {
	Type                 string         `json:"runtimeType"          toml:"runtime_type"`
	Path                 string         `json:"runtimePath"          toml:"runtime_path"`
	PodAnnotations       []string       `json:"PodAnnotations"       toml:"pod_annotations"`
	ContainerAnnotations []string       `json:"ContainerAnnotations" toml:"container_annotations"`
	Options              map[string]any `json:"options"              toml:"options"`
}

// IsGuarded reports whether the handler's pods run under gpuguard.
func (h Handler) IsGuarded() bool {
	return path.Base(h.Path) == paths.ShimBinary || h.Path == "" && h.Type == gpuguardType
}

// SystemdCgroup reports whether the handler has runc use the systemd cgroup driver.
func (h Handler) SystemdCgroup() bool { return h.Options["SystemdCgroup"] == true }

// Matches compares a handler from containerd's status with one from its file. Only
// their printed forms agree: JSON and TOML differ in their numbers and their empty lists.
func (h Handler) Matches(other Handler) bool { return fmt.Sprint(h) == fmt.Sprint(other) }

// MissingAnnotationConfig returns the settings that keep an annotation from the shim, as they should be.
func (h Handler) MissingAnnotationConfig() (settings []string) {
	if !allMatch(h.PodAnnotations, "gpuguard.io/checkpoint-signal", "gpuguard.io/nested") {
		settings = append(settings, `pod_annotations = ["gpuguard.io/*"]`)
	}
	if !allMatch(h.ContainerAnnotations, "io.kubernetes.pod.terminationGracePeriod", "io.kubernetes.container.terminationMessagePath") {
		settings = append(settings, `container_annotations = ["io.kubernetes.pod.*", "io.kubernetes.container.*"]`)
	}
	return settings
}

func allMatch(patterns []string, annotations ...string) bool {
	return !slices.ContainsFunc(annotations, func(annotation string) bool {
		return !slices.ContainsFunc(patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, annotation)
			return matches
		})
	})
}

// Handlers are all of CRI's.
type Handlers struct {
	Default string             `json:"defaultRuntimeName" toml:"default_runtime_name"`
	ByName  map[string]Handler `json:"runtimes"           toml:"runtimes"`
}

// ListHandlers returns those that containerd runs with. CRI's own list has only
// their names, and is missing before containerd 2.0.
func ListHandlers(ctx context.Context, conn *grpc.ClientConn) (Handlers, error) {
	status, err := cri.NewRuntimeServiceClient(conn).Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return Handlers{}, err
	}
	var config struct {
		Containerd Handlers `json:"containerd"`
	}
	if err := json.Unmarshal([]byte(status.GetInfo()["config"]), &config); err != nil {
		return Handlers{}, fmt.Errorf("read the settings in CRI's status: %w", err)
	}
	if len(config.Containerd.ByName) == 0 {
		return Handlers{}, errors.New("CRI's status lists no handler")
	}
	return config.Containerd, nil
}
