/* The driver's one thread. While there is work, it tells the GPUs what this process draws, which NVML then shows. */
#include <signal.h>
#include <sys/file.h>

#include "driver.h"

static const double REPORT_EVERY_S = 0.002, LAPSES_AFTER_S = 0.25, AVERAGED_OVER_S = 0.1;
static const double NEGLIGIBLE_SHARE = 0.004;

static pthread_cond_t new_work = PTHREAD_COND_INITIALIZER;

void note_new_work(void) { pthread_cond_signal(&new_work); }

/* This process's, or a new one. Null if there are too many. */
static load *own_load(gpu *g) {
    unsigned pid = getpid();
    load *vacant = NULL;
    for (load *l = g->loads; l < g->loads + MAX_LOADS; l++) {
        if (!is_current(g, l))
            vacant = l;
        else if (l->pid == pid)
            return l;
    }
    if (vacant) *vacant = (load){.pid = pid};
    return vacant;
}

/* NVML has counted the watts of the last report, so the energy is corrected by what `done` really took. */
static bool report(const device *done, double passed_s, unsigned *neighbours) {
    gpu *g = done->gpu;
    advance(g);
    g->follows_loads = 1;
    load *own = own_load(g);
    if (!own) return false;
    if (!g->counter_is_stuck && !g->draw_w)
        g->energy_mj += 1e3 * (done->energy_j - own->watts * passed_s) * (1 + g->counter_error);
    double span_s = passed_s > AVERAGED_OVER_S ? passed_s : AVERAGED_OVER_S;
    own->busy += (done->busy_s - own->busy * passed_s) / span_s;
    own->memory += (done->memory_s - own->memory * passed_s) / span_s;
    own->watts = done->watts;
    own->until_s = g->advanced_to_s + LAPSES_AFTER_S;
    *neighbours = 0;
    for (const load *l = g->loads; l < g->loads + MAX_LOADS; l++)
        *neighbours += l != own && is_current(g, l) && l->watts;
    return own->busy > NEGLIGIBLE_SHARE;
}

/* Returns whether there will be more to tell. NVML can hold its lock for long, so the driver's is let go meanwhile. */
static bool report_device(device *d, double passed_s) {
    device done = *d;
    d->busy_s = d->memory_s = d->energy_j = 0;
    pthread_mutex_unlock(&driver_lock);
    flock(gpus_fd, LOCK_EX);
    bool is_warm = report(&done, passed_s, &done.neighbours);
    flock(gpus_fd, LOCK_UN);
    pthread_mutex_lock(&driver_lock);
    d->neighbours = done.neighbours;
    return is_warm || done.watts;
}

static void *report_loads(void *unused) {
    bool is_warm[MAX_DEVICES] = {false};
    pthread_mutex_lock(&driver_lock);
    for (double reported_s = now_s();;) {
        run_devices();
        double passed_s = now_s() - reported_s;
        reported_s += passed_s;
        bool is_needed = false;
        for (int i = 0; i < device_count; i++)
            if (is_warm[i] || devices[i].busy_queues || devices[i].busy_s)
                is_warm[i] = report_device(devices + i, passed_s);
        for (int i = 0; i < device_count; i++) is_needed |= is_warm[i] || devices[i].busy_queues || devices[i].busy_s;
        if (is_needed) {
            sleep_unlocked(REPORT_EVERY_S);
        } else {
            pthread_cond_wait(&new_work, &driver_lock);
            reported_s = now_s();
        }
    }
    return unused;
}

void start_reporting_loads(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, report_loads, NULL)) misuse("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
}
