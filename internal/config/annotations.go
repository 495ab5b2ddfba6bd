package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// AnnotationPrefix is the prefix of all gpuguard annotation keys.
const AnnotationPrefix = "gpuguard.io/"

const (
	// maxValueLength limits an annotation's value, because error messages quote an invalid value.
	maxValueLength = 4096
	// defaultInterruptedExitCode is the conventional exit code of a process that SIGTERM has killed: 128 + 15.
	defaultInterruptedExitCode = 143
)

var errGPUsOnPod = errors.New("a pod gets GPUs from Kubernetes only; set resources.limits[nvidia.com/gpu] instead")

// Annotations holds the parsed gpuguard.io/ annotations of a workload.
type Annotations struct {
	Checkpoint CheckpointPolicy
	// GPUs lists the devices that a container gets if CRI did not create it: UUIDs, indexes, "all" or IMEX channels.
	GPUs []string
	// NoNested disables Docker GPU support in privileged containers.
	NoNested bool
}

// annotationParsers maps the name of each annotation, without the prefix, to the function that parses its value.
var annotationParsers = map[string]func(*Annotations, string) error{
	"checkpoint-signal":     func(a *Annotations, v string) error { return a.Checkpoint.setSignal(v) },
	"checkpoint-timeout":    func(a *Annotations, v string) error { return a.Checkpoint.setTimeout(v) },
	"checkpoint-target":     func(a *Annotations, v string) error { return a.Checkpoint.setTarget(v) },
	"checkpoint-containers": func(a *Annotations, v string) error { return a.Checkpoint.setContainers(v) },
	"checkpoint-on":         func(a *Annotations, v string) error { return a.Checkpoint.setTriggers(v) },
	"interrupted-exit-code": func(a *Annotations, v string) error { return a.Checkpoint.setExitCode(v) },
	"nested":                (*Annotations).setNested,
	"gpus":                  (*Annotations).setGPUs,
}

// DefaultAnnotations returns the built-in values, which apply if neither the workload nor the config sets any.
func DefaultAnnotations() Annotations {
	return Annotations{Checkpoint: CheckpointPolicy{
		Target:              Target{Mode: TargetAuto},
		OnStop:              true,
		OnNotice:            true,
		InterruptedExitCode: defaultInterruptedExitCode,
	}}
}

// InvalidAnnotation is an annotation with an unknown name or a bad value.
type InvalidAnnotation struct {
	Err error
	// ForFence is true for an annotation of Fence. An annotation with an unknown name counts as an annotation of Checkpoint.
	ForFence bool
}

// ParseAnnotations parses a workload's annotations. An annotation that the workload does not set, or that
// is invalid, keeps its value from defaults. Keys without [AnnotationPrefix] are ignored.
func ParseAnnotations(annotations map[string]string, defaults Annotations, isPod bool) (parsed Annotations, invalid []InvalidAnnotation) {
	parsed = defaults
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		name, hasPrefix := strings.CutPrefix(key, AnnotationPrefix)
		if !hasPrefix {
			continue
		}
		edited := parsed
		err := edited.Apply(name, annotations[key])
		if name == "gpus" && isPod {
			err = errGPUsOnPod
		}
		if err == nil {
			parsed = edited
			continue
		}
		forFence := name == "gpus" || name == "nested"
		invalid = append(invalid, InvalidAnnotation{Err: fmt.Errorf("annotation %s: %w", key, err), ForFence: forFence})
	}
	return parsed, invalid
}

// Apply parses and sets one annotation. The name does not include [AnnotationPrefix].
func (a *Annotations) Apply(name, value string) error {
	parse, known := annotationParsers[name]
	if !known {
		names := slices.Sorted(maps.Keys(annotationParsers))
		return fmt.Errorf("no such annotation; those under %s are %s", AnnotationPrefix, strings.Join(names, ", "))
	}
	if len(value) > maxValueLength {
		return fmt.Errorf("the value is longer than %d bytes", maxValueLength)
	}
	return parse(a, strings.TrimSpace(value))
}

func (a *Annotations) setNested(value string) error {
	a.NoNested = value == "off"
	if value != "auto" && value != "off" {
		return fmt.Errorf("%q is neither auto nor off", value)
	}
	return nil
}

func (a *Annotations) setGPUs(value string) (err error) {
	a.GPUs, err = splitList(value)
	return err
}

// splitList splits a comma-separated list and skips empty items. A list with no items is an error.
func splitList(value string) ([]string, error) {
	var items []string
	for item := range strings.SplitSeq(value, ",") {
		item = strings.TrimSpace(item)
		if item != "" {
			items = append(items, item)
		}
	}
	if len(items) == 0 {
		return nil, errors.New("the list is empty")
	}
	return items, nil
}
