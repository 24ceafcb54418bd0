/* The GPUs that CUDA_VISIBLE_DEVICES leaves, and what they say of themselves. */
#include "driver.h"

device devices[MAX_DEVICES];
int device_count, gpus_fd = -1;
static gpu *gpus;
static unsigned gpu_count;

typedef struct {
    char text[sizeof gpus->uuid];
} uuid_text;

/* A GPU in MIG mode has one instance. */
static uuid_text instance_uuid(const gpu *g) {
    uuid_text uuid;
    snprintf(uuid.text, sizeof uuid.text, "MIG-00000000%.35s", g->uuid + strlen("GPU-00000000"));
    return uuid;
}

/* By its index, or by enough of its UUID. */
static gpu *gpu_named(const char *word) {
    char *end;
    unsigned long index = strtoul(word, &end, 10);
    if (!*end) return index < gpu_count ? gpus + index : NULL;
    gpu *found = NULL;
    for (gpu *g = gpus; g < gpus + gpu_count; g++) {
        bool is_instance = g->mig && !strncmp(instance_uuid(g).text, word, strlen(word));
        if (!is_instance && strncmp(g->uuid, word, strlen(word))) continue;
        if (found) return NULL;
        found = g;
    }
    return found;
}

/* The list ends at the first word that names no GPU. */
static CUresult choose_devices(char *list) {
    gpu *g;
    for (char *word; (word = strtok_r(list, ", ", &list)) && (g = gpu_named(word));) {
        for (int i = 0; i < device_count; i++)
            if (devices[i].gpu == g) return CUDA_ERROR_INVALID_DEVICE;
        devices[device_count++].gpu = g;
    }
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult find_devices(void) {
    if (!gpus) gpus = map_gpus(&gpu_count, &gpus_fd);
    if (!gpus || gpu_count > MAX_DEVICES) return CUDA_ERROR_NO_DEVICE;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char list[MAX_DEVICES * sizeof(uuid_text)];
    snprintf(list, sizeof list, "%s", visible ? visible : "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15");
    device_count = 0;
    return choose_devices(list);
}

CUresult check_device(CUdevice ordinal) {
    return ordinal >= 0 && ordinal < device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    REQUIRE(count);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    REQUIRE(device);
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    ENTER();
    REQUIRE(name && room > 0);
    TRY(check_device(device));
    snprintf(name, room, "%s%s", devices[device].gpu->name, devices[device].gpu->mig ? " MIG 1g.10gb" : "");
    return CUDA_SUCCESS;
}

static CUresult get_uuid(CUuuid *uuid, CUdevice device, bool knows_of_mig) {
    ENTER();
    REQUIRE(uuid);
    TRY(check_device(device));
    const gpu *g = devices[device].gpu;
    uuid_text instance = instance_uuid(g);
    const char *digits = (g->mig && knows_of_mig ? instance.text : g->uuid) + strlen("GPU");
    for (size_t i = 0; i < sizeof uuid->bytes; i++, digits += 2) {
        digits += *digits == '-';
        uuid->bytes[i] = (char)strtoul((char[]){digits[0], digits[1], 0}, NULL, 16);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return get_uuid(uuid, device, false); }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return get_uuid(uuid, device, true); }

static int pci_bus(CUdevice device) { return FIRST_PCI_BUS + (int)(devices[device].gpu - gpus); }

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
    ENTER();
    REQUIRE(id && room > 0);
    TRY(check_device(device));
    snprintf(id, room, "0000:%02X:00.0", pci_bus(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    REQUIRE(value);
    TRY(check_device(device));
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
            return *value = pci_bus(device), CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
        case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
            return *value = 0, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
            REQUIRE(DRIVER_VERSION >= 12030);
            return *value = devices[device].gpu->mps != 0, CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_VALUE;
}
