//go:build gpu

// Package gpu tests the inventory and the fence against the real NVIDIA driver of the host.
package gpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>

#define NOT_LOADED -1

// count_devices stores the number of devices in count. It returns CUDA's status code, or NOT_LOADED.
static int count_devices(int *count) {
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
	if (!cuda)
		return NOT_LOADED;
	int (*init)(unsigned) = dlsym(cuda, "cuInit");
	int (*get_count)(int *) = dlsym(cuda, "cuDeviceGetCount");
	if (!init || !get_count)
		return NOT_LOADED;
	int status = init(0);
	return status ? status : get_count(count);
}
*/
import "C"

import (
	"errors"
	"fmt"
)

// cudaNoDevice is CUDA_ERROR_NO_DEVICE.
const cudaNoDevice = 100

// cudaDeviceCount returns the number of devices that CUDA reports to this process.
func cudaDeviceCount() (int, error) {
	var count C.int
	status := C.count_devices(&count)
	switch status {
	case 0, cudaNoDevice:
		return int(count), nil
	case C.NOT_LOADED:
		return 0, errors.New("cannot load libcuda.so.1")
	default:
		return 0, fmt.Errorf("CUDA returned status %d", status)
	}
}
