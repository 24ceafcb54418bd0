/* A stand-in for libnvidia-ml. Its GPUs live in a file that all processes share, so a lock outlives whoever set it.
 * clfreq/gpu/simulated.py writes that file, mirrors its layout, and switches on the faults. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "nvml_types.h"
#include "simulated_gpu.h"

static gpu *gpus;
static unsigned gpu_count, starts; /* NVML counts its starts, and closes at the last shutdown */
static int state_fd = -1;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

static unsigned as_read_mw(const gpu *g, double watts) { return 1e3 * watts * (1 + g->power_error); }

static int is_handle(const gpu *g) { return gpus && g >= gpus && g < gpus + gpu_count; }

static int enter(gpu *g, const char *call) {
    char word[80];
    pthread_mutex_lock(&threads);
    flock(state_fd, LOCK_EX);
    if (!gpus) return NVML_UNINITIALIZED;
    if (!is_handle(g)) return NVML_INVALID_ARGUMENT;
    if (g->lost) return NVML_GPU_IS_LOST;
    if (g->failure) return (int)g->failure;
    advance(g);
    snprintf(word, sizeof word, " %s ", call + strlen("nvmlDevice"));
    return strstr(g->refused, word) ? (int)g->refusal : NVML_SUCCESS;
}

static int leave(int status) {
    flock(state_fd, LOCK_UN);
    pthread_mutex_unlock(&threads);
    return status;
}

static int enter_setter(gpu *g, const char *call, unsigned first, unsigned second) {
    int status = enter(g, call);
    if (!is_handle(g)) return status;
    logged_call *entry = &g->log[g->log_count++ % LOG_LENGTH];
    *entry = (logged_call){.time_s = now_s(), .first = first, .second = second};
    snprintf(entry->call, sizeof entry->call, "%s", call + strlen("nvmlDevice"));
    if (status) return status;
    int is_unrestricted = g->anyone_sets_application_clocks && strstr(call, "ApplicationsClocks");
    if (g->no_permission && !is_unrestricted) return NVML_NO_PERMISSION;
    int lets_others_in = !g->queues_calls;
    if (lets_others_in) leave(0);
    if (g->blocks_s) usleep((useconds_t)(g->blocks_s * 1e6));
    if (lets_others_in) status = enter(g, call);
    g->settles_at_s = now_s() + g->settles_s;
    return status;
}

/* The body runs if the GPU answers at all, and may set `status`. */
#define QUERY(name, body, ...) \
    int nvmlDevice##name(gpu *g, __VA_ARGS__) { \
        int status = enter(g, __func__); \
        if (!status) { \
            body; \
        } \
        return leave(status); \
    }
#define SETTER(name, first, second, body, ...) \
    int nvmlDevice##name(gpu *g, ##__VA_ARGS__) { \
        int status = enter_setter(g, __func__, first, second); \
        if (!status) { \
            body; \
            advance(g); \
        } \
        return leave(status); \
    }

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    int fd;
    gpu *mapped = map_gpus(&gpu_count, &fd);
    if (!mapped) return NVML_DRIVER_NOT_LOADED;
    if (state_fd >= 0) close(state_fd);
    gpus = mapped, state_fd = fd;
    starts++;
    return NVML_SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (!starts) return NVML_UNINITIALIZED;
    if (--starts) return NVML_SUCCESS;
    munmap(gpus, gpu_count * sizeof(gpu));
    close(state_fd);
    gpus = NULL, gpu_count = 0, state_fd = -1;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(int status) { return status ? "Simulated Error" : "Success"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpu_count, NVML_SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, gpu **handle) {
    return index < gpu_count ? (*handle = gpus + index, NVML_SUCCESS) : NVML_INVALID_ARGUMENT;
}

/* Not NVML's: lets a test say what the GPU draws from now on. */
int clfreqSimulatedDraw(unsigned index, double watts) {
    int status = enter(gpus + index, "nvmlDeviceDraw");
    if (!status) gpus[index].draw_w = watts;
    return leave(status);
}

/* Descending, as NVML lists them. With mem_mhz 0 the memory clocks, else the core clocks at that one. */
static int list_clocks(const gpu *g, unsigned mem_mhz, unsigned *count, unsigned *out) {
    unsigned found = 0, last = 0, room = *count;
    for (unsigned i = g->pair_count; i--;) {
        unsigned mhz = g->pairs[i][!mem_mhz];
        if (mhz == last || (mem_mhz && g->pairs[i][1] != mem_mhz)) continue;
        if (found < room) out[found] = mhz;
        found++, last = mhz;
    }
    *count = found;
    return !found ? NVML_NOT_FOUND : found > room ? NVML_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static int is_listed(const gpu *g, unsigned core_mhz, unsigned mem_mhz) {
    for (unsigned i = 0; i < g->pair_count; i++)
        if (g->pairs[i][0] == core_mhz && g->pairs[i][1] == mem_mhz) return 1;
    return 0;
}

typedef struct {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
} pci_info;
typedef struct {
    unsigned pid;
    unsigned long long memory_bytes;
    unsigned gpu_instance, compute_instance;
} process_info;
typedef struct {
    unsigned pid;
    unsigned long long timestamp;
    unsigned sm, memory, encoder, decoder;
} process_sample;

static int sample_processes(const gpu *g, unsigned long long timestamp, unsigned *count, process_sample *out) {
    process_sample all[MAX_PROCESSES + MAX_LOADS];
    unsigned found = 0, room = out ? *count : 0;
    for (unsigned i = 0; i < g->process_count; i++)
        all[found++] = (process_sample){.pid = g->processes[i][0], .timestamp = timestamp, .sm = g->processes[i][1]};
    for (const load *l = g->loads; l < g->loads + MAX_LOADS; l++)
        if (is_current(g, l))
            all[found++] = (process_sample){.pid = l->pid, .timestamp = timestamp, .sm = 100 * l->busy};
    if (!found) return NVML_NOT_FOUND;
    *count = found;
    if (found > room) return NVML_INSUFFICIENT_SIZE;
    memcpy(out, all, found * sizeof *all);
    return NVML_SUCCESS;
}

static int list_processes(const gpu *g, unsigned are_graphics, unsigned *count, process_info *out) {
    unsigned found = 0, room = out ? *count : 0;
    for (unsigned i = 0; i < g->process_count; i++) {
        if ((g->graphics_processes >> i & 1) != are_graphics) continue;
        if (found < room) out[found] = (process_info){.pid = g->processes[i][0]};
        found++;
    }
    for (const load *l = g->loads; l < g->loads + MAX_LOADS; l++) {
        if (are_graphics || !is_current(g, l)) continue;
        if (found < room) out[found] = (process_info){.pid = l->pid};
        found++;
    }
    *count = found;
    return found > room ? NVML_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static int set_application_clocks(gpu *g, unsigned core_mhz, unsigned mem_mhz) {
    if (!is_listed(g, core_mhz, mem_mhz)) return NVML_INVALID_ARGUMENT;
    if (g->ignores_application_clocks) return NVML_SUCCESS;
    g->application_core_mhz = core_mhz, g->application_mem_mhz = mem_mhz;
    g->boost_is_off = g->architecture >= NVML_ARCHITECTURE_PASCAL;
    return NVML_SUCCESS;
}

static void reset_application_clocks(gpu *g) {
    if (g->ignores_application_clocks) return;
    g->application_core_mhz = g->default_core_mhz, g->application_mem_mhz = g->default_mem_mhz;
    g->boost_is_off = 0;
}

typedef struct {
    unsigned gpu, memory;
} utilisation;

static utilisation busiest(const gpu *g) {
    double busy = 0, memory = g->memory_utilisation_percent / 100.0;
    for (const load *l = g->loads; l < g->loads + MAX_LOADS; l++)
        if (is_current(g, l)) busy += l->busy, memory += l->memory;
    utilisation whole = {least(100 * busy + 0.5, 100), least(100 * memory + 0.5, 100)};
    for (unsigned i = 0; i < g->process_count; i++)
        if (g->processes[i][1] > whole.gpu) whole.gpu = g->processes[i][1];
    return whole;
}

#define EITHER(type, core, mem) *out = (type) == NVML_CLOCK_MEMORY ? (mem) : (core)

// clang-format off
QUERY(GetName, snprintf(out, size, "%s", g->name), char *out, unsigned size)
QUERY(GetUUID, snprintf(out, size, "%s", g->uuid), char *out, unsigned size)
QUERY(GetPciInfo_v3, *out = (pci_info){.bus = FIRST_PCI_BUS + (g - gpus)}, pci_info *out)
QUERY(GetMinorNumber, *out = (g - gpus + g->minor_shift) % gpu_count, unsigned *out)
QUERY(GetArchitecture, *out = g->architecture, unsigned *out)
QUERY(GetMigMode, *current = *pending = g->mig, unsigned *current, unsigned *pending)
QUERY(GetEnforcedPowerLimit, *out = g->limit_w * 1e3, unsigned *out)
QUERY(GetSupportedMemoryClocks, status = list_clocks(g, 0, count, out), unsigned *count, unsigned *out)
QUERY(GetSupportedGraphicsClocks, status = list_clocks(g, mem, count, out), unsigned mem, unsigned *count, unsigned *out)
QUERY(GetClockInfo, EITHER(type, g->core_mhz, g->mem_mhz), int type, unsigned *out)
QUERY(GetMaxClockInfo, *out = g->pairs[g->pair_count - 1][type == NVML_CLOCK_MEMORY], int type, unsigned *out)
QUERY(GetApplicationsClock, EITHER(type, g->application_core_mhz, g->application_mem_mhz), int type, unsigned *out)
QUERY(GetDefaultApplicationsClock, EITHER(type, g->default_core_mhz, g->default_mem_mhz), int type, unsigned *out)
QUERY(GetAutoBoostedClocksEnabled, *now = g->auto_boost; *by_default = 1, unsigned *now, unsigned *by_default)
QUERY(GetUtilizationRates, *out = busiest(g), utilisation *out)
QUERY(GetAPIRestriction, *out = api != NVML_RESTRICTED_APPLICATION_CLOCKS || !g->anyone_sets_application_clocks, int api,
      unsigned *out)
QUERY(GetPowerUsage, *out = as_read_mw(g, g->average_over_s ? g->average_w : power_w(g)), unsigned *out)
QUERY(GetTotalEnergyConsumption, *out = g->counter_mj; if (g->counter_read_us) usleep(g->counter_read_us),
      unsigned long long *out)
QUERY(GetFieldValues,
      for (nvml_field *f = fields; f < fields + count; f++) {
          f->status = f->id == NVML_FIELD_POWER_INSTANT ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
          f->type = NVML_VALUE_UNSIGNED_INT;
          f->value.as_unsigned = as_read_mw(g, power_w(g));
      },
      int count, nvml_field *fields)
QUERY(GetComputeRunningProcesses_v3, status = list_processes(g, 0, count, out), unsigned *count, process_info *out)
QUERY(GetGraphicsRunningProcesses_v3, status = list_processes(g, 1, count, out), unsigned *count, process_info *out)
QUERY(GetProcessUtilization, status = sample_processes(g, since + 1, count, out),
      process_sample *out, unsigned *count, unsigned long long since)

SETTER(SetGpuLockedClocks, low, high, g->lock_low_mhz = low; g->lock_high_mhz = high, unsigned low, unsigned high)
SETTER(ResetGpuLockedClocks, 0, 0, g->lock_low_mhz = g->lock_high_mhz = 0)
SETTER(SetMemoryLockedClocks, low, high, g->lock_mem_mhz = high, unsigned low, unsigned high)
SETTER(ResetMemoryLockedClocks, 0, 0, g->lock_mem_mhz = 0)
SETTER(SetAutoBoostedClocksEnabled, on, 0, g->auto_boost = on, unsigned on)
SETTER(SetApplicationsClocks, mem, core, status = set_application_clocks(g, core, mem), unsigned mem, unsigned core)
SETTER(ResetApplicationsClocks, 0, 0, reset_application_clocks(g))
// clang-format on
