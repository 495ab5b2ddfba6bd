// Package workload identifies the container and the pod that an OCI spec belongs to.
package workload

import (
	"strconv"
	"time"
)

// containerd's CRI plugin sets these annotations on every spec. It sets them after it has copied the pod's
// annotations, so a pod cannot override them. containerd's constants for these keys cannot be imported.
const (
	containerTypeKey = "io.kubernetes.cri.container-type"
	containerNameKey = "io.kubernetes.cri.container-name"
	namespaceKey     = "io.kubernetes.cri.sandbox-namespace"
	podNameKey       = "io.kubernetes.cri.sandbox-name"
	podUIDKey        = "io.kubernetes.cri.sandbox-uid"
)

// gracePeriodKey is an annotation that kubelet sets. containerd copies it to the spec only
// if it matches the runtime handler's container_annotations.
const gracePeriodKey = "io.kubernetes.pod.terminationGracePeriod"

// defaultGracePeriod is Kubernetes' default for terminationGracePeriodSeconds.
const defaultGracePeriod = 30 * time.Second

// Pod identifies a pod. For a container that CRI did not create, it holds the
// containerd namespace and the container's ID, and no UID.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid,omitempty"`
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// Role says whether a container belongs to a pod, and whether it is the pod's sandbox.
type Role int

const (
	// Standalone is a container that was created without CRI, for example by ctr or nerdctl.
	Standalone Role = iota
	// Sandbox is a pod's pause container.
	Sandbox
	// Member is any other container of a pod.
	Member
)

// Container identifies a container.
type Container struct {
	ID   string
	Name string
	Role Role
	Pod  Pod
	// Grace is the pod's terminationGracePeriodSeconds.
	Grace time.Duration
}

// Identify reads a container's identity from its spec's annotations.
func Identify(namespace, id string, annotations map[string]string) Container {
	c := Container{ID: id, Name: id, Pod: Pod{Namespace: namespace, Name: id}, Grace: defaultGracePeriod}
	switch annotations[containerTypeKey] {
	case "sandbox":
		c.Role = Sandbox
	case "container":
		c.Role = Member
	default:
		return c
	}

	c.Name = annotations[containerNameKey]
	c.Pod = Pod{Namespace: annotations[namespaceKey], Name: annotations[podNameKey], UID: annotations[podUIDKey]}
	if seconds, err := strconv.ParseUint(annotations[gracePeriodKey], 10, 32); err == nil {
		c.Grace = time.Duration(seconds) * time.Second
	}
	return c
}
