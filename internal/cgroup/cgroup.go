// Package cgroup finds the cgroups of containers and pods, and reads their processes and memory usage.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/containerd/cgroups/v3"
)

// Mountpoint is where cgroups are mounted, on the host and in containers.
const Mountpoint = "/sys/fs/cgroup"

// leafLinkCount is the link count of a directory with no subdirectories. Each subdirectory adds one link.
const leafLinkCount = 2

// Group is a cgroup in the unified (v2) hierarchy or, on cgroup v1, in the hierarchy of the devices controller.
type Group struct {
	Path    string
	Unified bool
}

// Unified reports whether the host uses only cgroup v2.
func Unified() bool { return cgroups.Mode() == cgroups.Unified }

// DeviceRoot returns the root of the hierarchy that controls access to devices.
func DeviceRoot() Group {
	if Unified() {
		return Group{Path: Mountpoint, Unified: true}
	}
	return Group{Path: filepath.Join(Mountpoint, "devices")}
}

// Of returns the cgroup of a process. It reads /proc/PID/cgroup, so it works with every cgroup driver.
func Of(pid int) (Group, error) {
	v1Paths, v2Path, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return Group{}, err
	}
	root := DeviceRoot()
	path := v2Path
	if !root.Unified {
		path = v1Paths["devices"]
	}
	if path == "" || path == "/" {
		return Group{}, fmt.Errorf("process %d has no cgroup of its own", pid)
	}
	return Group{Path: filepath.Join(root.Path, path), Unified: root.Unified}, nil
}

// PodParent returns the parent cgroup, and reports whether it is the cgroup of the pod with the given UID.
// Kubelet names a pod's cgroup "pod<uid>", or "…-pod<u_i_d>.slice" with the systemd cgroup driver.
func (g Group) PodParent(uid string) (Group, bool) {
	parent := Group{Path: filepath.Dir(g.Path), Unified: g.Unified}
	if uid == "" {
		return parent, false
	}
	name := filepath.Base(parent.Path)
	systemdSuffix := "-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
	return parent, name == "pod"+uid || strings.HasSuffix(name, systemdSuffix)
}

// EnableControllers enables all controllers of a v2 cgroup for its children. If one controller
// fails, it still tries the others. The cgroup itself must have no processes.
func (g Group) EnableControllers() error {
	available, err := os.ReadFile(filepath.Join(g.Path, "cgroup.controllers"))
	for controller := range strings.FieldsSeq(string(available)) {
		writeErr := os.WriteFile(filepath.Join(g.Path, "cgroup.subtree_control"), []byte("+"+controller), 0)
		err = errors.Join(err, writeErr)
	}
	return err
}

// PIDs lists the processes in the cgroup and in all of its descendants.
func (g Group) PIDs() ([]int, error) {
	var pids []int
	err := filepath.WalkDir(g.Path, func(path string, entry fs.DirEntry, err error) error {
		// The cgroup of a nested container can be removed during the walk.
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err != nil {
			return err
		}
		if !entry.IsDir() {
			return nil
		}

		// The read fails for a removed cgroup, and for a threaded cgroup, whose processes are listed in its parent.
		listing, _ := os.ReadFile(filepath.Join(path, "cgroup.procs"))
		for field := range strings.FieldsSeq(string(listing)) {
			if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
				pids = append(pids, pid)
			}
		}

		// Most cgroups have no children, only dozens of control files. Do not spend time on listing those files.
		if info, err := entry.Info(); err == nil && info.Sys().(*syscall.Stat_t).Nlink == leafLinkCount {
			return fs.SkipDir
		}
		return nil
	})
	return pids, err
}
