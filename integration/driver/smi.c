// A stand-in nvidia-smi. It takes -L, --version, and one query as CSV.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <nvml.h>

static int fail(const char *what, const char *why)
{
	fprintf(stderr, "%s: %s\n", what, why);
	return 1;
}

static void list(unsigned index, nvmlDevice_t gpu)
{
	char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	nvmlDevice_t slice;
	nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
	printf("GPU %u: Simulated GPU (UUID: %s)\n", index, uuid);
	for (unsigned i = 0; nvmlDeviceGetMigDeviceHandleByIndex(gpu, i, &slice) == NVML_SUCCESS; i++) {
		nvmlDeviceGetUUID(slice, uuid, sizeof uuid);
		printf("  MIG 1g.5gb      Device  %u: (UUID: %s)\n", i, uuid);
	}
}

static void query(nvmlDevice_t gpu)
{
	char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	nvmlPciInfo_t pci;
	nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
	nvmlDeviceGetPciInfo_v3(gpu, &pci);
	printf("%s, %s\n", uuid, pci.busId);
}

int main(int argc, char **argv)
{
	const char *option = argc > 1 ? argv[1] : "-L";
	// Unlike the real nvidia-smi, this also loads CUDA, to show that a workload could load it.
	if (!dlopen("libcuda.so.1", RTLD_NOW))
		return fail("Failed to load CUDA", dlerror());
	nvmlReturn_t result = nvmlInit_v2();
	if (result != NVML_SUCCESS)
		return fail("Failed to initialize NVML", nvmlErrorString(result));
	if (strcmp(option, "--version") == 0) {
		char version[NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE];
		nvmlSystemGetDriverVersion(version, sizeof version);
		return printf("DRIVER version      : %s\n", version) < 0;
	}
	nvmlDevice_t gpu;
	for (unsigned i = 0; nvmlDeviceGetHandleByIndex_v2(i, &gpu) == NVML_SUCCESS; i++) {
		if (strcmp(option, "-L") == 0)
			list(i, gpu);
		else if (strcmp(option, "--query-gpu=uuid,pci.bus_id") == 0)
			query(gpu);
		else
			return fail(option, "not an option of the stand-in");
	}
	return 0;
}
