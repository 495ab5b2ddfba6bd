// A stand-in libnvidia-ml.so.1, with the calls that go-nvml and the toolkit make.
#include <string.h>

#include <nvml.h>

#include "gpus.h"

#define MAX_SLICES 7
#define SLICE_PROFILE_ID 19
// While this file exists, starting the library never returns.
#define HANG_FILE "/run/testnode/nvml-hangs"
#define KERNEL_VERSION "/proc/driver/nvidia/version"

// A MIG device has a parent GPU. Its GPU instance has only compute instance 0.
struct nvmlDevice_st {
	const struct card *card;
	struct nvmlDevice_st *parent, *slices;
	unsigned index, gi, slice_count;
	char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
};

static struct nvmlDevice_st gpus[GPU_COUNT], slices[GPU_COUNT][MAX_SLICES];
static unsigned gpu_count;

#define GPU(device) ((device).handle)
#define ANSWER(out, value) return *(out) = (value), NVML_SUCCESS

static void find_slices(struct nvmlDevice_st *gpu)
{
	for (unsigned gi = 1; gi <= MAX_SLICES; gi++) {
		unsigned cap = 3 + gpu->card->minor * 135 + gi * 9;
		if (!opens("/dev/nvidia-caps/nvidia-cap%u", cap) || !opens("/dev/nvidia-caps/nvidia-cap%u", cap + 1))
			continue;
		struct nvmlDevice_st *slice = &gpu->slices[gpu->slice_count];
		*slice = (struct nvmlDevice_st){.card = gpu->card, .parent = gpu, .index = gpu->slice_count++, .gi = gi};
		snprintf(slice->uuid, sizeof slice->uuid, "MIG-%.32s%04u", gpu->uuid + 4, gi);
	}
}

static int kernel_is_of_another_version(void)
{
	char line[128] = VERSION;
	FILE *file = fopen(KERNEL_VERSION, "r");
	if (file) {
		if (!fgets(line, sizeof line, file))
			line[0] = 0;
		fclose(file);
	}
	return !strstr(line, VERSION);
}

nvmlReturn_t nvmlInit_v2(void)
{
	while (access(HANG_FILE, F_OK) == 0)
		usleep(50000);
	if (!opens("/dev/nvidiactl", 0))
		return NVML_ERROR_DRIVER_NOT_LOADED;
	if (kernel_is_of_another_version())
		return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
	gpu_count = 0;
	for (int i = 0; i < GPU_COUNT; i++) {
		if (!opens("/dev/nvidia%u", cards[i].minor))
			continue;
		struct nvmlDevice_st *gpu = &gpus[gpu_count];
		*gpu = (struct nvmlDevice_st){.card = &cards[i], .index = gpu_count++, .slices = slices[i]};
		strcpy(gpu->uuid, "GPU-xxxxxxxx-0000-4000-8000-000000000000");
		memset(gpu->uuid + 4, cards[i].letter, 8);
		find_slices(gpu);
	}
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t result)
{
	switch (result) {
	case NVML_ERROR_DRIVER_NOT_LOADED:
		return "Driver Not Loaded";
	case NVML_ERROR_LIB_RM_VERSION_MISMATCH:
		return "Driver/library version mismatch";
	default:
		return "Unknown Error";
	}
}

static nvmlReturn_t answer_text(char *out, unsigned length, const char *text)
{
	return (unsigned)snprintf(out, length, "%s", text) < length ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) { return answer_text(version, length, VERSION); }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { ANSWER(count, gpu_count); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) { return answer_text(name, length, "Simulated GPU"); }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) { return answer_text(uuid, length, GPU(device)->uuid); }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) { ANSWER(index, GPU(device)->index); }
nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) { ANSWER(minor, GPU(device)->card->minor); }
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) { ANSWER(memory, (nvmlMemory_t){.total = 40ULL << 30}); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
	if (index >= gpu_count)
		return NVML_ERROR_INVALID_ARGUMENT;
	ANSWER(&device->handle, &gpus[index]);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
	for (struct nvmlDevice_st *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
		if (strcmp(gpu->uuid, uuid) == 0)
			ANSWER(&device->handle, gpu);
		for (unsigned i = 0; i < gpu->slice_count; i++)
			if (strcmp(gpu->slices[i].uuid, uuid) == 0)
				ANSWER(&device->handle, &gpu->slices[i]);
	}
	return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
	*pci = (nvmlPciInfo_t){.bus = GPU(device)->card->bus};
	snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, pci->bus, 0);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending)
{
	ANSWER(current, *pending = GPU(device)->slice_count > 0);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *slice)
{
	if (index >= GPU(device)->slice_count)
		return NVML_ERROR_NOT_FOUND;
	ANSWER(&slice->handle, &GPU(device)->slices[index]);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) { ANSWER(count, MAX_SLICES); }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is) { ANSWER(is, GPU(device)->parent != NULL); }
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t slice, nvmlDevice_t *device) { ANSWER(&device->handle, GPU(slice)->parent); }
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t slice, unsigned *id) { ANSWER(id, GPU(slice)->gi); }
nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t slice, unsigned *id) { ANSWER(id, 0); }

// Every MIG device has the profile 1g.5gb, so the instances' handles carry no data.
nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t slice, nvmlDeviceAttributes_t *attributes) { ANSWER(attributes, (nvmlDeviceAttributes_t){.memorySizeMB = 4864}); }
nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *gi) { return NVML_SUCCESS; }
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t gi, unsigned id, nvmlComputeInstance_t *ci) { return NVML_SUCCESS; }
nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gi, nvmlGpuInstanceInfo_t *info) { ANSWER(info, (nvmlGpuInstanceInfo_t){.profileId = SLICE_PROFILE_ID}); }
nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t ci, nvmlComputeInstanceInfo_t *info) { ANSWER(info, (nvmlComputeInstanceInfo_t){.profileId = 0}); }

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned profile, nvmlGpuInstanceProfileInfo_t *info)
{
	if (profile != NVML_GPU_INSTANCE_PROFILE_1_SLICE)
		return NVML_ERROR_NOT_SUPPORTED;
	ANSWER(info, (nvmlGpuInstanceProfileInfo_t){.id = SLICE_PROFILE_ID});
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t gi, unsigned profile, unsigned engine, nvmlComputeInstanceProfileInfo_t *info)
{
	if (profile != NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE)
		return NVML_ERROR_NOT_SUPPORTED;
	ANSWER(info, (nvmlComputeInstanceProfileInfo_t){.id = 0});
}
