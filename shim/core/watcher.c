#include "watcher.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "clock.h"
#include "grid.h"
#include "inside.h"
#include "link.h"
#include "slots.h"

enum { GATED_POLL_NS = 100000 }; /* the GPU stands idle until the watcher finds that a gated launch is ready */
enum { QUIET_PER_PAUSE = 64 };   /* polls slow down while nothing changes, which keeps a duration's error near 1% */
enum { SWEEP_CHECK_NS = 100000, SWEEP_CHECKS = 10000, STOP_PATIENCE_S = 2 }; /* with a watcher that a driver blocks */

/* Waking a thread can take 100 us, and a launch that is over by then would seem to take no time. So in a stream of
 * short launches, the watcher keeps to its grid until the next sample is overdue, unless the driver times them. */
enum { LINGER_NS = 2 * WATCH_EVERY_NS };

/* The open watches of one queue, oldest first. */
typedef struct lane {
    struct lane *next;
    uint64_t queue;
    watch *first, **end;
} lane;

/* One pass over the lanes. */
typedef struct {
    int64_t now;
    bool is_look; /* otherwise only gated launches are advanced */
    bool opens_gates, gives_up;
    bool found_gated, found_at_gate;
} sweep;

_Atomic unsigned watches_open;
_Atomic bool watcher_awaits_governor;

static pthread_t thread;
static _Atomic bool is_started, is_stopping, wants_waking, must_open_gates;
static _Atomic uint64_t sweeps_asked, sweeps_served;
static _Atomic(watch *) arrivals, spent; /* newest first */

/* Of changes to those two. A program's ThreadSanitizer sees a lock, but not this library's atomics. */
static pthread_mutex_t handing_over = PTHREAD_MUTEX_INITIALIZER;

/* The thread's own. */
static lane *lanes;
static grid looks;
static int64_t swept_ns, changed_ns, linger_until_ns;

/* Reports. */

static void report_start(watch *w) {
    text message = link_message(OP_START);
    text_print(&message, ",\"slot\":%u,\"queue\":%" PRIu64, w->slot, w->queue);
    text_print(&message, ",\"at_ns\":%" PRId64 ",\"ticket\":%u", w->start_ns, w->ticket);
    link_send(&message, URGENT);
    w->is_announced = true;
}

static void report_end(const watch *w, int64_t end_ns, bool has_succeeded, bool has_more) {
    text message = link_message(OP_END);
    text_print(&message, ",\"slot\":%u,\"queue\":%" PRIu64, w->slot, w->queue);
    text_print(&message, ",\"queued_ns\":%" PRId64 ",\"start_ns\":%" PRId64 ",\"end_ns\":%" PRId64, w->queued_ns,
               w->start_ns, end_ns);
    text_add_string(&message, ",\"bag\":[");
    for (unsigned i = 0; i < w->bag_size; i++)
        text_print(&message, "%s[%u,%u]", i ? "," : "", w->bag[i].slot, w->bag[i].count);
    text_print(&message, "],\"more\":%s,\"ok\":%s", json_bool(has_more), json_bool(has_succeeded));
    if (w->ticket) text_print(&message, ",\"ticket\":%u,\"held_ns\":%" PRId64, w->ticket, w->held_ns);
    link_send(&message, w->ticket ? URGENT : BATCHED);
}

/* One watch. */

static bool is_polled_quickly(const watch *w) { return w->is_gated || w->ticket; }

/* For something first seen in this sweep. A gated launch is looked at in every sweep, and its times are known to lie
 * after its queueing and after its gate's opening. */
static int64_t stamp_ns(const watch *w, const sweep *s) {
    changed_ns = s->now;
    if (!is_polled_quickly(w)) return grid_stamp_ns(&looks, s->now, w->queued_ns);
    int64_t earliest_ns = max_ns(swept_ns, w->state == WAITING ? w->queued_ns : w->start_ns);
    return earliest_ns + (now_ns() - earliest_ns) / 2;
}

static void open_gate(watch *w) {
    if (!w->is_gated) return;
    int64_t now = now_ns(); /* read first: the kernel may take this thread's core */
    w->calls->open_gate(w);
    w->is_gated = false;
    if (w->state != AT_GATE) return;
    w->state = RUNNING;
    w->held_ns = now - w->start_ns;
    w->start_ns = changed_ns = now;
}

static void push(_Atomic(watch *) *stack, watch *w) {
    pthread_mutex_lock(&handing_over);
    w->next = atomic_exchange(stack, w);
    pthread_mutex_unlock(&handing_over);
}

static watch *take_all(_Atomic(watch *) *stack) {
    if (!*stack) return NULL;
    pthread_mutex_lock(&handing_over);
    watch *newest = atomic_exchange(stack, NULL);
    pthread_mutex_unlock(&handing_over);
    return newest;
}

static void discard(watch *w) {
    open_gate(w);
    push(&spent, w);
    watches_open--;
}

void watcher_release_spent(void) {
    for (watch *w = take_all(&spent), *older; w; w = older) {
        older = w->next;
        w->calls->release(w);
        free(w);
    }
}

static void begin(watch *w, const sweep *s) {
    w->start_ns = stamp_ns(w, s);
    w->state = w->is_gated ? AT_GATE : RUNNING;
    if (!w->is_gated) return;
    w->ticket = link_ticket();
    report_start(w);
}

static void finish(watch *w, const sweep *s, outcome result, bool has_more) {
    int64_t end_ns = stamp_ns(w, s);
    int64_t exact_ns = w->calls->duration_ns(w);
    if (exact_ns && w->ticket)
        end_ns = w->start_ns + exact_ns;
    else if (exact_ns)
        w->start_ns = end_ns - exact_ns;
    if (w->bag_size && !exact_ns) linger_until_ns = s->now + LINGER_NS;
    slot_note_duration(w->slot, end_ns - w->start_ns);
    report_end(w, end_ns, result == SUCCEEDED, has_more);
}

static bool may_be_long(const watch *w, const sweep *s) {
    int64_t cost_ns = slot_cost_ns(w->slot);
    return !cost_ns || cost_ns >= ANNOUNCED_NS || s->now - w->start_ns >= ANNOUNCED_NS;
}

/* Takes a watch as far as it will go. True when it is over. */
static bool advance(watch *w, const sweep *s, bool has_more) {
    if (!s->is_look && !is_polled_quickly(w)) return false;
    if (w->state == WAITING && w->calls->is_ready(w)) begin(w, s);
    if (w->state != RUNNING) return false;
    outcome result = w->calls->outcome(w);
    if (result != UNFINISHED) {
        finish(w, s, result, has_more);
        return true;
    }
    if (!w->is_announced && may_be_long(w, s)) report_start(w);
    return false;
}

/* The lanes. */

void watcher_add(watch *w) {
    bool is_gated = w->is_gated;
    watches_open++;
    push(&arrivals, w);
    if (is_gated || atomic_exchange(&wants_waking, false)) link_wake();
}

/* NULL without memory. */
static lane *lane_of(uint64_t queue) {
    for (lane *l = lanes; l; l = l->next)
        if (l->queue == queue) return l;
    lane *added = malloc(sizeof *added);
    if (!added) return NULL;
    *added = (lane){.next = lanes, .queue = queue, .end = &added->first};
    return lanes = added;
}

static void join_lane(watch *w) {
    lane *l = lane_of(w->queue);
    if (!l) {
        discard(w);
        return;
    }
    if (!l->first || !w->in_order) {
        changed_ns = now_ns();
        grid_resume(&looks, changed_ns, w->queued_ns);
    }
    w->next = NULL;
    *l->end = w;
    l->end = &w->next;
}

static void take_arrivals(void) {
    watch *oldest = NULL;
    for (watch *w = take_all(&arrivals), *older; w; w = older) {
        older = w->next;
        w->next = oldest;
        oldest = w;
    }
    for (watch *w = oldest, *newer; w; w = newer) {
        newer = w->next;
        join_lane(w);
    }
}

static void sweep_lane(lane *l, sweep *s) {
    if (s->opens_gates)
        for (watch *w = l->first; w; w = w->next) open_gate(w);
    for (watch **place = &l->first, *w; (w = *place);) {
        bool has_more = w->next || w != l->first;
        if (s->gives_up || advance(w, s, has_more)) {
            *place = w->next;
            if (!w->next) l->end = place;
            discard(w);
            continue;
        }
        s->found_gated |= is_polled_quickly(w);
        s->found_at_gate |= w->state == AT_GATE;
        if (w->in_order) break; /* nothing can happen behind it */
        place = &w->next;
    }
}

static void sweep_lanes(sweep *s) {
    for (lane **place = &lanes, *l; (l = *place);) {
        sweep_lane(l, s);
        if (l->first) {
            place = &l->next;
        } else {
            *place = l->next;
            free(l);
        }
    }
    swept_ns = s->now;
    if (s->is_look) grid_note_look(&looks, s->now);
}

static void on_go(unsigned ticket) {
    for (lane *l = lanes; l; l = l->next)
        for (watch *w = l->first; w; w = w->in_order ? NULL : w->next)
            if (w->state == AT_GATE && w->ticket == ticket) open_gate(w);
}

/* The thread. */

static void wait_after(const sweep *s) {
    int64_t pause_ns = min_ns((s->now - changed_ns) / QUIET_PER_PAUSE, SLOWEST_POLL_NS);
    if (!lanes && s->now >= linger_until_ns)
        grid_plan(&looks, s->now, NEVER);
    else if (s->now >= looks.due_ns)
        grid_plan(&looks, s->now, pause_ns);

    int64_t until_ns = looks.due_ns;
    if (!lanes && spent) until_ns = min_ns(until_ns, changed_ns + LINGER_NS);
    if (s->found_gated) until_ns = min_ns(until_ns, now_ns() + max_ns(pause_ns, GATED_POLL_NS));
    if (looks.is_resting) {
        wants_waking = true;
        if (arrivals) until_ns = 0; /* it came too early to see that */
    }
    bool is_brief = !looks.is_resting && !s->found_gated; /* so whatever comes meanwhile can wait for the next point */
    if (is_brief && link_can_wait(until_ns))
        sleep_until_ns(until_ns); /* which is cheaper than a wait on the sockets */
    else
        link_pump(until_ns, s->found_at_gate, on_go);
    wants_waking = false;
}

static void *run(void *unused) {
    enter_shim();
    prctl(PR_SET_TIMERSLACK, 1ul); /* by default a look may be put off by 50 us, to share another timer's wake-up */
    grid_plan(&looks, now_ns(), NEVER);
    for (;;) {
        /* Requests are read before arrivals are taken, so a sweep covers every launch that came before its request. */
        uint64_t asked = sweeps_asked;
        bool is_last = is_stopping;
        sweep s = {.opens_gates = atomic_exchange(&must_open_gates, false), .gives_up = is_last || !link_is_up};
        take_arrivals();
        s.now = now_ns();
        s.is_look = s.now >= looks.due_ns || asked != sweeps_served;
        sweep_lanes(&s);
        watcher_awaits_governor = s.found_at_gate;
        bool is_done = is_last || asked != sweeps_served || (!lanes && s.now >= changed_ns + LINGER_NS);
        if (is_done) watcher_release_spent();
        sweeps_served = asked;
        if (is_last) return unused;
        wait_after(&s);
    }
}

bool watcher_start(void) {
    if (is_started) return false; /* the last one never ended */
    sigset_t all, before;         /* the application's signals are for the application's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    is_stopping = false;
    is_started = !pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_started) pthread_setname_np(thread, "clfreq");
    return is_started;
}

/* An application can exit from a driver's callback: on this thread, or holding a lock that this thread waits for. */
static bool is_another_thread(void) { return is_started && !pthread_equal(thread, pthread_self()); }

void watcher_sweep(void) {
    uint64_t mine = ++sweeps_asked;
    link_wake();
    for (int i = 0; i < SWEEP_CHECKS && is_another_thread() && sweeps_served < mine; i++) sleep_ns(SWEEP_CHECK_NS);
}

void watcher_open_gates(void) {
    must_open_gates = true;
    watcher_sweep();
}

void watcher_stop(void) {
    is_stopping = true;
    link_wake();
    struct timespec until = {time(NULL) + STOP_PATIENCE_S, 0};
    if (is_another_thread() && !pthread_timedjoin_np(thread, NULL, &until)) is_started = false;
}

void watcher_after_fork(void) {
    is_started = must_open_gates = watcher_awaits_governor = false;
    pthread_mutex_init(&handing_over, NULL);
    arrivals = spent = NULL;
    lanes = NULL;
    watches_open = 0;
}
