package saver

import (
	"os"
	"slices"
)

// Signal sends the checkpoint signal to the savers, and returns the savers that it has reached.
// It opens a pidfd for each saver and then checks that the saver is still in the container, so
// that a recycled PID can never carry the signal to a process outside the container.
func (c Choice) Signal(group Group) ([]Process, error) {
	handles := make([]*os.Process, len(c.Savers))
	for i, p := range c.Savers {
		handle, err := os.FindProcess(p.PID)
		if err != nil {
			return nil, err
		}
		defer func() { _ = handle.Release() }()
		handles[i] = handle
	}
	inside, err := group.PIDs()
	if err != nil {
		return nil, err
	}
	var reached []Process
	for i, p := range c.Savers {
		if slices.Contains(inside, p.PID) && handles[i].Signal(c.signal) == nil {
			reached = append(reached, p)
		}
	}
	return reached, nil
}
