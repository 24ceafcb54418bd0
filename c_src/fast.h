/* NVML's calls that clfreq makes often or waits for, without the cost of ctypes. cffi reads this file too.
 * Functions return NVML's own status; 13 means that the library lacks the call. */

typedef struct {
    int core_mhz, mem_mhz, power_mw; /* -1 where the GPU does not say */
} clfreq_sample;

int clfreq_bind(const char *library);
int clfreq_lock_core(uintptr_t device, unsigned low_mhz, unsigned high_mhz);
int clfreq_unlock_core(uintptr_t device);
int clfreq_lock_memory(uintptr_t device, unsigned low_mhz, unsigned high_mhz);
int clfreq_unlock_memory(uintptr_t device);
int clfreq_set_application_clocks(uintptr_t device, unsigned mem_mhz, unsigned core_mhz);
int clfreq_reset_application_clocks(uintptr_t device);
int clfreq_read_energy(uintptr_t device, unsigned long long *energy_mj);
int clfreq_read_sample(uintptr_t device, clfreq_sample *sample);
