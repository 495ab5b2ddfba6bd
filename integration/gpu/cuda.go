//go:build gpu

// Package gpu tests the inventory and the fence against the host's own driver.
package gpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>

#define NOT_LOADED -1

// count_devices returns CUDA's status.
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

// cudaDevices returns how many devices CUDA offers this process.
func cudaDevices() (int, error) {
	var count C.int
	switch status := C.count_devices(&count); status {
	case 0, cudaNoDevice:
		return int(count), nil
	case C.NOT_LOADED:
		return 0, errors.New("cannot load libcuda.so.1")
	default:
		return 0, fmt.Errorf("CUDA's status is %d", status)
	}
}
