// Package nvml scans the driver through its own library. That cannot be unloaded
// and may hang, so each scan is meant to have a process of its own.
package nvml
