// A stand-in libcuda.so.1, which can count its devices.
#include "gpus.h"

#define CUDA_ERROR_NO_DEVICE 100

int cuDeviceGetCount(int *count)
{
	*count = 0;
	for (int i = 0; i < GPU_COUNT; i++)
		*count += opens("/dev/nvidia%u", cards[i].minor);
	return 0;
}

int cuInit(unsigned flags)
{
	int count;
	cuDeviceGetCount(&count);
	return count > 0 && opens("/dev/nvidiactl", 0) && opens("/dev/nvidia-uvm", 0) ? 0 : CUDA_ERROR_NO_DEVICE;
}
