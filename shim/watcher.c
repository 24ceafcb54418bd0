/* It polls. NVIDIA's driver delivers event callbacks in batches up to 20 ms late, and clWaitForEvents spins a core.
 * It is a native thread because pyopencl sometimes waits for a queue while it holds Python's lock. */
#include <inttypes.h>
#include <signal.h>

#include "shim.h"

enum { POLL_NS = 500000, GATED_POLL_NS = 100000, SLOWEST_POLL_NS = 4000000, ANNOUNCED_NS = 20000000 };

/* The open watches of one queue, oldest first. */
typedef struct lane {
    struct lane *next;
    handle queue;
    watch *first, **last;
} lane;

_Atomic uint32_t slot_cost_ns[MAX_SLOTS];
_Atomic unsigned watches_open;

static pthread_t thread;
static bool started;
static _Atomic(watch *) arrivals; /* newest first */
static _Atomic bool asleep, stopping, opening;
static lane *lanes;
static int64_t polled_ns, changed_ns;

void watcher_add(watch *w) {
    bool is_gated = w->gate; /* once it has arrived, it may be freed at any moment */
    watches_open++;
    w->next = arrivals;
    while (!atomic_compare_exchange_weak(&arrivals, &w->next, w)) continue;
    if (is_gated || atomic_exchange(&asleep, false)) link_wake();
}

static void open_gate(watch *w) {
    if (!w->gate) return;
    w->cl->clSetUserEventStatus(w->gate, CL_COMPLETE);
    w->cl->clReleaseEvent(w->gate);
    w->gate = NULL;
    if (w->state == ASKED) {
        w->state = RUNNING;
        changed_ns = w->start_ns = now_ns();
    }
}

static void discard(watch *w) {
    open_gate(w);
    while (w->need_count) w->cl->clReleaseEvent(w->needs[--w->need_count]);
    w->cl->clReleaseEvent(w->event);
    free(w);
    watches_open--;
}

static void take_arrivals(void) {
    watch *oldest = NULL;
    for (watch *w = atomic_exchange(&arrivals, NULL), *older; w; w = older) {
        older = w->next;
        w->next = oldest;
        oldest = w;
    }
    for (watch *w = oldest, *newer; w; w = newer) {
        newer = w->next;
        w->next = NULL;
        lane *l = lanes;
        while (l && l->queue != w->queue) l = l->next;
        if (!l && (l = malloc(sizeof *l))) {
            *l = (lane){lanes, w->queue, NULL, &l->first};
            lanes = l;
        }
        if (l && !l->first) changed_ns = now_ns();
        if (l) {
            *l->last = w;
            l->last = &w->next;
        } else
            discard(w);
    }
}

/* Negative for a command that failed, and for one that cannot be asked. */
static int status_of(const opencl *cl, handle event) {
    int status;
    return cl->clGetEventInfo(event, CL_EVENT_STATUS, sizeof status, &status, NULL) ? -1 : status;
}

/* For something first seen now: halfway between this look and the last moment at which it cannot have happened. */
static int64_t happened_ns(int64_t not_before) {
    changed_ns = now_ns();
    return (changed_ns + (polled_ns > not_before ? polled_ns : not_before)) / 2;
}

static void report_start(const watch *w, bool urgent) {
    text message = {0};
    text_print(&message, "{\"op\":\"start\",\"slot\":%u,\"at\":%" PRId64 ",\"ticket\":%u}", w->slot, w->start_ns,
               w->ticket);
    link_send(&message, NULL, 0, urgent);
}

static void report_end(watch *w, bool announced, bool succeeded) {
    int64_t end_ns = happened_ns(w->start_ns);
    uint64_t began, ended;
    if (!announced) end_ns = w->start_ns;
    if (w->profiled && !w->cl->clGetEventProfilingInfo(w->event, CL_PROFILING_START, 8, &began, NULL) &&
        !w->cl->clGetEventProfilingInfo(w->event, CL_PROFILING_END, 8, &ended, NULL) && began < ended)
        w->start_ns = end_ns - (int64_t)(ended - began);
    /* The estimate rises at once and falls slowly, so that a long launch is seldom missed. */
    int64_t took = end_ns - w->start_ns, cost = slot_cost_ns[w->slot];
    cost = took > cost ? took : (3 * cost + took) / 4;
    slot_cost_ns[w->slot] = cost < 1 ? 1 : cost > UINT32_MAX ? UINT32_MAX : cost;
    text message = {0};
    text_print(&message,
               "{\"op\":\"end\",\"slot\":%u,\"ticket\":%u,\"ok\":%d,\"times\":[%" PRId64 ",%" PRId64 ",%" PRId64
               "],\"bag\":[",
               w->slot, w->ticket, succeeded, w->queued_ns, w->start_ns, end_ns);
    for (unsigned i = 0; i < w->bag_size; i++)
        text_print(&message, "%s[%u,%u]", i ? "," : "", w->bag[i].slot, w->bag[i].count);
    text_add(&message, "]}", 2);
    link_send(&message, NULL, 0, w->ticket);
}

/* Takes a watch as far as it will go. True when it is over. */
static bool advance(watch *w) {
    bool was_running = w->state == RUNNING;
    if (w->state == WAITING) {
        for (; w->need_count; w->cl->clReleaseEvent(w->needs[--w->need_count]))
            if (status_of(w->cl, w->needs[w->need_count - 1]) > CL_COMPLETE) return false;
        w->start_ns = happened_ns(w->queued_ns);
        w->state = w->gate ? ASKED : RUNNING;
        if (w->gate) {
            w->ticket = link_ticket();
            report_start(w, true);
        }
    }
    if (w->state == ASKED) return false;
    int status = status_of(w->cl, w->event);
    uint32_t cost_ns = slot_cost_ns[w->slot];
    if (status <= CL_COMPLETE) {
        report_end(w, was_running, status == CL_COMPLETE);
        return true;
    }
    if (!was_running) report_start(w, !cost_ns || cost_ns >= ANNOUNCED_NS);
    return false;
}

static void on_go(unsigned ticket) {
    for (lane *l = lanes; l; l = l->next)
        for (watch *w = l->first; w; w = w->in_order ? NULL : w->next)
            if (w->state == ASKED && w->ticket == ticket) open_gate(w);
}

/* On an in-order queue nothing can happen behind the first watch that is not over. */
static void sweep(bool give_up, bool open_gates, bool *gated, bool *asked) {
    for (lane **place = &lanes, *l; (l = *place);) {
        for (watch *w = l->first; open_gates && w; w = w->next) open_gate(w);
        for (watch **at = &l->first, *w; (w = *at);) {
            if (give_up || advance(w)) {
                if (!(*at = w->next)) l->last = at;
                discard(w);
                continue;
            }
            *gated |= w->gate || w->ticket;
            *asked |= w->state == ASKED;
            if (w->in_order) break;
            at = &w->next;
        }
        if (l->first)
            place = &l->next;
        else {
            *place = l->next;
            free(l);
        }
    }
}

static void *run(void *unused) {
    pthread_setspecific(inside, &inside);
    for (bool last = false; !last;) {
        bool gated = false, asked = false, open_gates = opening;
        int64_t now = now_ns();
        last = stopping;
        take_arrivals();
        sweep(last || !link_is_up(), open_gates, &gated, &asked);
        if (open_gates) opening = false;
        polled_ns = now;
        /* Polls slow down while nothing changes, which keeps the error of a duration near 1%. */
        int64_t quiet = now - changed_ns, fastest = gated ? GATED_POLL_NS : POLL_NS;
        int64_t pause = quiet / 64 < fastest ? fastest : quiet / 64 > SLOWEST_POLL_NS ? SLOWEST_POLL_NS : quiet / 64;
        if (!lanes) {
            asleep = true;
            pause = arrivals ? 0 : -1;
        }
        if (!last) link_pump(pause, asked, on_go);
        asleep = false;
    }
    return unused;
}

bool watcher_start(void) {
    if (started) return false; /* the last one never ended */
    sigset_t all, before;      /* the application's signals are for the application's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    stopping = false;
    started = !pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_setname_np(thread, "clfreq");
    return started;
}

/* An application can exit from an event's callback: on this thread, or holding a lock that this thread waits for. */
static bool is_another_thread(void) { return started && !pthread_equal(thread, pthread_self()); }

/* Returns after a whole sweep, so every launch that was over before the call has been reported. */
void watcher_open_gates(void) {
    opening = true;
    link_wake();
    for (int i = 0; is_another_thread() && opening && i < 10000; i++) nanosleep(&(struct timespec){0, 100000}, NULL);
}

void watcher_stop(void) {
    stopping = true;
    link_wake();
    if (is_another_thread() && !pthread_timedjoin_np(thread, NULL, &(struct timespec){time(NULL) + 2, 0}))
        started = false;
}

void watcher_after_fork(void) {
    started = false;
    opening = false;
    arrivals = NULL;
    lanes = NULL;
    watches_open = 0;
}
