package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Kubelet's annotations, which arrive only through container_annotations.
const (
	messagePathKey   = "io.kubernetes.container.terminationMessagePath"
	messagePolicyKey = "io.kubernetes.container.terminationMessagePolicy"
)

// terminationMessagePath is the host's file of a container's termination message, or empty to write none.
type terminationMessagePath string

// terminationMessagePathOf leaves out a container that falls back on its log: any message would
// turn that off, and the log has gpuguard's line already.
func terminationMessagePathOf(spec *specs.Spec) (file terminationMessagePath) {
	if spec.Annotations[messagePolicyKey] != "File" {
		return ""
	}
	for _, m := range spec.Mounts {
		if m.Destination == spec.Annotations[messagePathKey] && !slices.Contains(m.Options, "ro") {
			file = terminationMessagePath(m.Source)
		}
	}
	return file
}

// write writes a message unless the workload has left one, which a program may parse.
func (e terminationMessagePath) write(message string) error {
	if e == "" {
		return nil
	}
	info, err := os.Lstat(string(e))
	// Kubelet may have removed an evicted pod's files.
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || !info.Mode().IsRegular() || info.Size() > 0 {
		return err
	}
	file, err := os.OpenFile(string(e), os.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(message)
	return errors.Join(err, file.Close())
}
