#include <dlfcn.h>
#include <stdint.h>

/* After stdint.h: cffi cannot read a header that includes another. */
#include "fast.h"
#include "nvml_types.h"

static struct {
    int (*lock_core)(void *, unsigned, unsigned), (*unlock_core)(void *);
    int (*lock_memory)(void *, unsigned, unsigned), (*unlock_memory)(void *);
    int (*set_application_clocks)(void *, unsigned, unsigned), (*reset_application_clocks)(void *);
    int (*energy)(void *, unsigned long long *);
    int (*clock)(void *, int, unsigned *);
    int (*fields)(void *, int, nvml_field *);
    int (*power)(void *, unsigned *);
} nvml;

#define CALL(name, device, ...) (nvml.name ? nvml.name((void *)device, ##__VA_ARGS__) : NVML_FUNCTION_NOT_FOUND)

/* pynvml has opened and initialised this library, so device handles are good in both. */
int clfreq_bind(const char *library) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
    if (!handle) return NVML_LIBRARY_NOT_FOUND;
    nvml.lock_core = dlsym(handle, "nvmlDeviceSetGpuLockedClocks");
    nvml.unlock_core = dlsym(handle, "nvmlDeviceResetGpuLockedClocks");
    nvml.lock_memory = dlsym(handle, "nvmlDeviceSetMemoryLockedClocks");
    nvml.unlock_memory = dlsym(handle, "nvmlDeviceResetMemoryLockedClocks");
    nvml.set_application_clocks = dlsym(handle, "nvmlDeviceSetApplicationsClocks");
    nvml.reset_application_clocks = dlsym(handle, "nvmlDeviceResetApplicationsClocks");
    nvml.energy = dlsym(handle, "nvmlDeviceGetTotalEnergyConsumption");
    nvml.clock = dlsym(handle, "nvmlDeviceGetClockInfo");
    nvml.fields = dlsym(handle, "nvmlDeviceGetFieldValues");
    nvml.power = dlsym(handle, "nvmlDeviceGetPowerUsage");
    return NVML_SUCCESS;
}

int clfreq_lock_core(uintptr_t device, unsigned low_mhz, unsigned high_mhz) {
    return CALL(lock_core, device, low_mhz, high_mhz);
}

int clfreq_unlock_core(uintptr_t device) { return CALL(unlock_core, device); }

int clfreq_lock_memory(uintptr_t device, unsigned low_mhz, unsigned high_mhz) {
    return CALL(lock_memory, device, low_mhz, high_mhz);
}

int clfreq_unlock_memory(uintptr_t device) { return CALL(unlock_memory, device); }

int clfreq_set_application_clocks(uintptr_t device, unsigned mem_mhz, unsigned core_mhz) {
    return CALL(set_application_clocks, device, mem_mhz, core_mhz);
}

int clfreq_reset_application_clocks(uintptr_t device) { return CALL(reset_application_clocks, device); }

int clfreq_read_energy(uintptr_t device, unsigned long long *energy_mj) { return CALL(energy, device, energy_mj); }

int clfreq_read_sample(uintptr_t device, clfreq_sample *sample) {
    unsigned value = 0;
    int status = CALL(clock, device, NVML_CLOCK_GRAPHICS, &value);
    sample->core_mhz = status ? -1 : (int)value;
    sample->mem_mhz = CALL(clock, device, NVML_CLOCK_MEMORY, &value) ? -1 : (int)value;
    /* From Ampere on, GetPowerUsage is an average over a second. */
    nvml_field instant = {.id = NVML_FIELD_POWER_INSTANT, .status = NVML_NOT_SUPPORTED};
    if (!CALL(fields, device, 1, &instant) && !instant.status)
        sample->power_mw = (int)instant.value.as_unsigned;
    else
        sample->power_mw = CALL(power, device, &value) ? -1 : (int)value;
    return status == NVML_GPU_IS_LOST ? status : NVML_SUCCESS;
}
