/* A simulated GPU, as the simulated NVML and the simulated CUDA driver share it: its state, clocks and power. */
#pragma once
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MAX_PAIRS = 1000, MAX_PROCESSES = 8, MAX_LOADS = 8, FIRST_PCI_BUS = 0x10, LOG_LENGTH = 4096 };
static const double COUNTER_PERIOD_S = 0.1, IDLE_SHARE = 0.2;

typedef struct {
    double time_s;
    char call[48];
    unsigned first, second;
} logged_call;

/* What a process of the simulated CUDA driver has running. It lapses unless it is renewed, as after a SIGKILL. */
typedef struct {
    double until_s;
    unsigned pid;
    float watts;        /* above idling; zero while it runs nothing */
    float busy, memory; /* its recent shares of the GPU's time, and of the memory's */
} load;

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
    load loads[MAX_LOADS]; /* what the simulated CUDA driver runs on it */
    double limit_w;
    /* How it misbehaves. */
    unsigned no_permission, lost, mig, ignores_application_clocks, cap_mhz, refusal;
    char refused[424]; /* calls that answer `refusal`, each between spaces */
    /* More of the simulated CUDA driver's. */
    double busy_s, busy_j;  /* the truth about all the time in which a kernel ran */
    unsigned follows_loads; /* from the first load on, it idles without one */
    unsigned mps;
    /* More ways to misbehave. */
    unsigned failure; /* what every call answers, as in a container that has lost its GPUs */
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

static inline double now_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static inline unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }

static inline int is_current(const gpu *g, const load *l) { return l->until_s > g->advanced_to_s; }

static inline double built_in_w(const gpu *g, int is_busy) {
    const unsigned *top = g->pairs[g->pair_count - 1];
    double core = (double)g->core_mhz / top[0], volts = core < 0.7 ? 0.8 : 0.8 + (core - 0.7) * 2 / 3;
    double loaded = 0.2 + 0.15 * g->mem_mhz / top[1] + 0.55 * core * volts * volts;
    return g->limit_w * loaded * (is_busy ? 1 : IDLE_SHARE);
}

static inline double power_w(const gpu *g) {
    if (g->draw_w) return g->draw_w;
    double watts = built_in_w(g, !g->follows_loads);
    for (const load *l = g->loads; l < g->loads + MAX_LOADS; l++)
        if (is_current(g, l)) watts += l->watts;
    return watts;
}

static inline unsigned core_due_mhz(const gpu *g) {
    int boosts = g->application_core_mhz == g->default_core_mhz && !g->boost_is_off;
    unsigned mhz = boosts ? g->boost_mhz : g->application_core_mhz;
    if (g->lock_high_mhz && !g->ignores_core_lock)
        mhz = least(mhz < g->lock_low_mhz ? g->lock_low_mhz : mhz, g->lock_high_mhz);
    return g->cap_mhz ? least(mhz, g->cap_mhz) : mhz;
}

static inline unsigned mem_due_mhz(const gpu *g) {
    unsigned mhz = g->lock_mem_mhz && !g->ignores_memory_lock ? g->lock_mem_mhz : g->application_mem_mhz;
    return g->p2_mem_mhz ? least(mhz, g->p2_mem_mhz) : mhz;
}

static inline void advance(gpu *g) {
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

/* The GPUs in the file that _CLFREQ_SIMULATION names, or null. Whoever changes one holds an flock on `fd`. */
static inline gpu *map_gpus(unsigned *count, int *fd) {
    const char *path = getenv("_CLFREQ_SIMULATION");
    struct stat file;
    *fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (*fd < 0) return NULL;
    void *mapped = fstat(*fd, &file) || file.st_size % sizeof(gpu)
                       ? MAP_FAILED
                       : mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (mapped == MAP_FAILED) return close(*fd), NULL;
    *count = file.st_size / sizeof(gpu);
    return mapped;
}
