// Package nvml reads information about the driver and its GPUs through the NVIDIA
// Management Library (NVML). The library cannot be unloaded and its calls may hang,
// so each scan should run in a separate process. [Scanner] starts those processes.
package nvml
