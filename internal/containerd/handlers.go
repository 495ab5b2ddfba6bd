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
	// HandlerName is the name of gpuguard's runtime handler and of its RuntimeClass.
	HandlerName = "gpuguard"
	// RuncType is the runtime type of containerd's runc shim. gpuguard's handler has
	// this type too, and selects gpuguard's shim with runtime_path.
	RuncType = "io.containerd.runc.v2"

	// gpuguardType is the runtime type that selects gpuguard's shim when runtime_path is not set.
	gpuguardType = "io.containerd.gpuguard.v2"
)

// Patterns for the annotations that a runtime handler must pass to the shim.
var (
	PodAnnotations       = []string{"gpuguard.io/*"}
	ContainerAnnotations = []string{"io.kubernetes.pod.*", "io.kubernetes.container.*"}
)

// Handler is the config of a CRI runtime handler, from containerd's config file (TOML) or the CRI status (JSON).
type Handler struct {
	Type                 string         `json:"runtimeType"          toml:"runtime_type"`
	Path                 string         `json:"runtimePath"          toml:"runtime_path"`
	PodAnnotations       []string       `json:"PodAnnotations"       toml:"pod_annotations"`
	ContainerAnnotations []string       `json:"ContainerAnnotations" toml:"container_annotations"`
	Options              map[string]any `json:"options"              toml:"options"`
}

// IsGuarded reports whether the handler runs pods with gpuguard's shim.
func (h Handler) IsGuarded() bool {
	if h.Path != "" {
		return path.Base(h.Path) == paths.ShimBinary
	}
	return h.Type == gpuguardType
}

// SystemdCgroup reports whether the handler configures runc to use the systemd cgroup driver.
func (h Handler) SystemdCgroup() bool { return h.Options["SystemdCgroup"] == true }

// Matches reports whether a handler from the CRI status equals a handler from the config file. It compares
// their printed forms, because JSON and TOML decode numbers and empty lists to different Go values.
func (h Handler) Matches(other Handler) bool { return fmt.Sprint(h) == fmt.Sprint(other) }

// MissingAnnotationConfig returns the TOML lines that the handler needs so that containerd passes
// all required annotations to the shim. It returns nil if the handler already passes them.
func (h Handler) MissingAnnotationConfig() []string {
	var missing []string
	if !allMatch(h.PodAnnotations, "gpuguard.io/checkpoint-signal", "gpuguard.io/nested") {
		missing = append(missing, `pod_annotations = ["gpuguard.io/*"]`)
	}
	kubeletKeys := []string{"io.kubernetes.pod.terminationGracePeriod", "io.kubernetes.container.terminationMessagePath"}
	if !allMatch(h.ContainerAnnotations, kubeletKeys...) {
		missing = append(missing, `container_annotations = ["io.kubernetes.pod.*", "io.kubernetes.container.*"]`)
	}
	return missing
}

// allMatch reports whether every annotation key matches at least one of the patterns.
func allMatch(patterns []string, keys ...string) bool {
	for _, key := range keys {
		matchesKey := func(pattern string) bool {
			matches, _ := path.Match(pattern, key)
			return matches
		}
		if !slices.ContainsFunc(patterns, matchesKey) {
			return false
		}
	}
	return true
}

// Handlers holds all CRI runtime handlers, and the name of the default handler.
type Handlers struct {
	Default string             `json:"defaultRuntimeName" toml:"default_runtime_name"`
	ByName  map[string]Handler `json:"runtimes"           toml:"runtimes"`
}

// ListHandlers returns the runtime handlers of the running containerd. It reads the config in the verbose CRI
// status, because the status's RuntimeHandlers field lacks the handlers' config, and is empty before containerd 2.0.
func ListHandlers(ctx context.Context, conn *grpc.ClientConn) (Handlers, error) {
	status, err := cri.NewRuntimeServiceClient(conn).Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return Handlers{}, err
	}
	var config struct {
		Containerd Handlers `json:"containerd"`
	}
	if err := json.Unmarshal([]byte(status.GetInfo()["config"]), &config); err != nil {
		return Handlers{}, fmt.Errorf("decode the config in containerd's CRI status: %w", err)
	}
	if len(config.Containerd.ByName) == 0 {
		return Handlers{}, errors.New("containerd's CRI status lists no runtime handler")
	}
	return config.Containerd, nil
}
