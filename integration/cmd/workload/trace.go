package main

import (
	"fmt"
	"os"
	"time"
)

// heartbeatInterval is how often a process writes a line to its trace to show that it is still running.
const heartbeatInterval = 50 * time.Millisecond

// openTrace opens a trace file, and returns a function that appends a line "<unix nanoseconds> <word> [detail]" to it.
// Tests put the file on a volume, so that they can read it after the container is gone.
func openTrace(path string) (func(text string), error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	return func(text string) { fmt.Fprintln(file, time.Now().UnixNano(), text) }, nil
}
