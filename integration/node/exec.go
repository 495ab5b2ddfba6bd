package node

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Exec runs a command, for example on the node or in a container, and returns its standard output.
// If the command fails, the error includes its standard error.
type Exec func(ctx context.Context, command ...string) (string, error)

// Run is the [Exec] that runs a command on the node itself.
func Run(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout())
	defer cancel()
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, args[0], args[1:]...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), err
}

// InDebian is like [Run], for a program that needs the libraries of the unpacked Debian packages.
func InDebian(ctx context.Context, command ...string) (string, error) {
	return Run(ctx, append([]string{"env", debianLibraryVariable()}, command...)...)
}

// Processes returns the PIDs of the node's processes whose command line has the given argument.
// The program's name counts as an argument.
func Processes(argument string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		cmdline, _ := os.ReadFile(path)
		var pid int
		if _, err := fmt.Sscanf(path, "/proc/%d/", &pid); err != nil {
			continue
		}
		// Every argument in cmdline ends with a NUL byte.
		if strings.Contains("\x00"+string(cmdline), "\x00"+argument+"\x00") {
			pids = append(pids, pid)
		}
	}
	return pids
}

// shellWords quotes words for a shell. Every word, including the first, has a space in front of it.
func shellWords(words ...string) (line string) {
	for _, word := range words {
		line += " '" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return line
}
