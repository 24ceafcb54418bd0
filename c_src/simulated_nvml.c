/* A stand-in for libnvidia-ml. Its GPUs live in a file that all processes share, so a lock outlives whoever set it.
 * clfreq/gpu/simulated.py writes that file, mirrors its layout, and switches on the faults. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "nvml_types.h"

enum { MAX_PAIRS = 1024, MAX_PROCESSES = 8, LOG_LENGTH = 4096 };
static const double COUNTER_PERIOD_S = 0.1;

typedef struct {
    double time_s;
    char call[48];
    unsigned first, second;
} logged_call;

/* A service of an earlier release shares this with newer jobs, so the size and the offsets must stay.
 * A new field takes its room from the end of `refused`, and zero is how the GPU behaved without it. */
typedef struct {
    /* What the GPU is doing. A test kernel can watch the first two words through a host-mapped buffer. */
    unsigned core_mhz, mem_mhz;
    unsigned lock_low_mhz, lock_high_mhz, lock_mem_mhz, application_core_mhz, application_mem_mhz, auto_boost;
    double settles_at_s, advanced_to_s, energy_mj, counter_mj;
    /* What it is. */
    char name[64], uuid[48];
    unsigned architecture, default_core_mhz, default_mem_mhz, boost_mhz, pair_count, pairs[MAX_PAIRS][2];
    double limit_w;
    /* How it misbehaves. */
    unsigned no_permission, lost, mig, ignores_application_clocks, cap_mhz, refusal;
    char refused[448]; /* calls that answer `refusal`, each between spaces */
    unsigned failure;  /* what every call answers, as in a container that has lost its GPUs */
    unsigned ignores_core_lock, ignores_memory_lock;
    unsigned anyone_sets_application_clocks; /* in spite of no_permission */
    unsigned boost_is_off;                   /* from Pascal on, between setting application clocks and resetting them */
    unsigned p2_mem_mhz;                     /* the most that the memory reaches, as on a GeForce card that computes */
    unsigned counter_is_stuck;
    float counter_error, power_error; /* 0.5 reads half as much again as the truth, and -1 reads nothing */
    float average_over_s, average_w;  /* GetPowerUsage: over 1 s from Ampere on, except on the A100 */
    unsigned counter_read_us;
    unsigned queues_calls;               /* a setter that blocks holds up every call, about any GPU */
    unsigned minor_shift;                /* from its index to its device file's number */
    unsigned graphics_processes;         /* a bit for each of `processes` */
    unsigned memory_utilisation_percent; /* as a test or a kernel says */
    double blocks_s, settles_s, draw_w;  /* draw_w, unless it is zero, replaces the built-in power curve */
    unsigned process_count, processes[MAX_PROCESSES][2]; /* PID and utilisation */
    /* Every setter that was called. */
    unsigned log_count;
    logged_call log[LOG_LENGTH];
} gpu;

static gpu *gpus;
static unsigned gpu_count, starts; /* NVML counts its starts, and closes at the last shutdown */
static int state_fd = -1;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

static double now_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }

static double power_w(const gpu *g) {
    if (g->draw_w) return g->draw_w;
    const unsigned *top = g->pairs[g->pair_count - 1];
    double core = (double)g->core_mhz / top[0], volts = core < 0.7 ? 0.8 : 0.8 + (core - 0.7) * 2 / 3;
    return g->limit_w * (0.2 + 0.15 * g->mem_mhz / top[1] + 0.55 * core * volts * volts);
}

static unsigned as_read_mw(const gpu *g, double watts) { return 1e3 * watts * (1 + g->power_error); }

static unsigned core_due_mhz(const gpu *g) {
    int boosts = g->application_core_mhz == g->default_core_mhz && !g->boost_is_off;
    unsigned mhz = boosts ? g->boost_mhz : g->application_core_mhz;
    if (g->lock_high_mhz && !g->ignores_core_lock)
        mhz = least(mhz < g->lock_low_mhz ? g->lock_low_mhz : mhz, g->lock_high_mhz);
    return g->cap_mhz ? least(mhz, g->cap_mhz) : mhz;
}

static unsigned mem_due_mhz(const gpu *g) {
    unsigned mhz = g->lock_mem_mhz && !g->ignores_memory_lock ? g->lock_mem_mhz : g->application_mem_mhz;
    return g->p2_mem_mhz ? least(mhz, g->p2_mem_mhz) : mhz;
}

static void advance(gpu *g) {
    double now = now_s(), edge = (long long)(now / COUNTER_PERIOD_S) * COUNTER_PERIOD_S;
    if (!g->advanced_to_s || g->advanced_to_s > now) g->advanced_to_s = now;
    double passed_s = now - g->advanced_to_s, counted_mw = 1e3 * power_w(g) * (1 + g->counter_error);
    if (!g->counter_is_stuck) {
        if (edge > g->advanced_to_s) g->counter_mj = g->energy_mj + counted_mw * (edge - g->advanced_to_s);
        g->energy_mj += counted_mw * passed_s;
    }
    double renewed = passed_s < g->average_over_s ? passed_s / g->average_over_s : 1;
    g->average_w += renewed * (power_w(g) - g->average_w);
    g->advanced_to_s = now;
    if (now < g->settles_at_s) return;
    g->core_mhz = core_due_mhz(g);
    g->mem_mhz = mem_due_mhz(g);
}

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
    const char *path = getenv("_CLFREQ_SIMULATION");
    struct stat file;
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return NVML_DRIVER_NOT_LOADED;
    void *mapped = fstat(fd, &file) || file.st_size % sizeof(gpu)
                       ? MAP_FAILED
                       : mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) return close(fd), NVML_DRIVER_NOT_LOADED;
    if (state_fd >= 0) close(state_fd);
    gpus = mapped, gpu_count = file.st_size / sizeof(gpu), state_fd = fd;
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

static int room_for_processes(const gpu *g, const void *out, unsigned *count) {
    unsigned room = out ? *count : 0;
    *count = g->process_count;
    return *count > room ? NVML_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static int list_processes(const gpu *g, unsigned are_graphics, unsigned *count, process_info *out) {
    unsigned found = 0, room = out ? *count : 0;
    for (unsigned i = 0; i < g->process_count; i++) {
        if ((g->graphics_processes >> i & 1) != are_graphics) continue;
        if (found < room) out[found] = (process_info){.pid = g->processes[i][0]};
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
    utilisation whole = {.memory = least(g->memory_utilisation_percent, 100)};
    for (unsigned i = 0; i < g->process_count; i++)
        if (g->processes[i][1] > whole.gpu) whole.gpu = g->processes[i][1];
    return whole;
}

#define EITHER(type, core, mem) *out = (type) == NVML_CLOCK_MEMORY ? (mem) : (core)

// clang-format off
QUERY(GetName, snprintf(out, size, "%s", g->name), char *out, unsigned size)
QUERY(GetUUID, snprintf(out, size, "%s", g->uuid), char *out, unsigned size)
QUERY(GetPciInfo_v3, *out = (pci_info){.bus = 0x10 + (g - gpus)}, pci_info *out)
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
QUERY(GetProcessUtilization,
      status = g->process_count ? room_for_processes(g, out, count) : NVML_NOT_FOUND;
      for (unsigned i = 0; !status && i < *count; i++)
          out[i] = ((process_sample){.pid = g->processes[i][0], .timestamp = since + 1, .sm = g->processes[i][1]}),
      process_sample *out, unsigned *count, unsigned long long since)

SETTER(SetGpuLockedClocks, low, high, g->lock_low_mhz = low; g->lock_high_mhz = high, unsigned low, unsigned high)
SETTER(ResetGpuLockedClocks, 0, 0, g->lock_low_mhz = g->lock_high_mhz = 0)
SETTER(SetMemoryLockedClocks, low, high, g->lock_mem_mhz = high, unsigned low, unsigned high)
SETTER(ResetMemoryLockedClocks, 0, 0, g->lock_mem_mhz = 0)
SETTER(SetAutoBoostedClocksEnabled, on, 0, g->auto_boost = on, unsigned on)
SETTER(SetApplicationsClocks, mem, core, status = set_application_clocks(g, core, mem), unsigned mem, unsigned core)
SETTER(ResetApplicationsClocks, 0, 0, reset_application_clocks(g))
// clang-format on
