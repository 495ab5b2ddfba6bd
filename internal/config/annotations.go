package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// AnnotationPrefix starts the key of every annotation of gpuguard's.
const AnnotationPrefix = "gpuguard.io/"

// maxValueLength keeps a bad value from flooding the error that quotes it.
const maxValueLength = 4096

// Annotations is what a workload asks of gpuguard.
type Annotations struct {
	Checkpoint CheckpointPolicy
	// GPUs is the grant of a container that CRI did not make: UUIDs, indexes, "all" or IMEX channels.
	GPUs []string
	// NoNested leaves Docker's GPU support out of privileged containers.
	NoNested bool
}

var annotationParsers = map[string]func(*Annotations, string) error{
	"checkpoint-signal":     func(s *Annotations, v string) error { return s.Checkpoint.setSignal(v) },
	"checkpoint-timeout":    func(s *Annotations, v string) error { return s.Checkpoint.setTimeout(v) },
	"checkpoint-target":     func(s *Annotations, v string) error { return s.Checkpoint.setTarget(v) },
	"checkpoint-containers": func(s *Annotations, v string) error { return s.Checkpoint.setContainers(v) },
	"checkpoint-on":         func(s *Annotations, v string) error { return s.Checkpoint.setTriggers(v) },
	"interrupted-exit-code": func(s *Annotations, v string) error { return s.Checkpoint.setExitCode(v) },
	"nested": func(s *Annotations, v string) error {
		s.NoNested = v == "off"
		if v != "auto" && v != "off" {
			return fmt.Errorf("%q is neither auto nor off", v)
		}
		return nil
	},
	"gpus": func(s *Annotations, v string) (err error) {
		s.GPUs, err = splitList(v)
		return err
	},
}

// DefaultAnnotations is the Set of a workload with no annotations.
func DefaultAnnotations() Annotations {
	return Annotations{Checkpoint: CheckpointPolicy{
		Target:              Target{Mode: TargetAuto},
		OnStop:              true,
		OnNotice:            true,
		InterruptedExitCode: 143,
	}}
}

// Apply sets one annotation, named without the prefix.
func (s *Annotations) Apply(name, value string) error {
	parse, known := annotationParsers[name]
	if !known {
		return fmt.Errorf("no such annotation; those under %s are %s", AnnotationPrefix, strings.Join(slices.Sorted(maps.Keys(annotationParsers)), ", "))
	}
	if len(value) > maxValueLength {
		return fmt.Errorf("the value is longer than %d bytes", maxValueLength)
	}
	return parse(s, strings.TrimSpace(value))
}

// ParseAnnotations lays a workload's annotations over the operator's defaults.
func ParseAnnotations(annotations map[string]string, defaults Annotations, isPod bool) (Annotations, error) {
	set := defaults
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		name, ours := strings.CutPrefix(key, AnnotationPrefix)
		if !ours {
			continue
		}
		err := set.Apply(name, annotations[key])
		if name == "gpus" && isPod {
			err = errors.New("a pod gets GPUs from Kubernetes only; set resources.limits[nvidia.com/gpu] instead")
		}
		if err != nil {
			return Annotations{}, fmt.Errorf("annotation %s: %w", key, err)
		}
	}
	return set, nil
}

func splitList(value string) ([]string, error) {
	var items []string
	for item := range strings.SplitSeq(value, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	if len(items) == 0 {
		return nil, errors.New("the list is empty")
	}
	return items, nil
}
