/* A watched launch lies between two events on its stream. They are never recorded into a capture, since a launch that
 * is captured gets no watch. */
#include "tap.h"

enum { PROMPT_CALLS_NS = 100000 }; /* calls that take longer have loaded the kernel, or lost their core */
enum { LEAST_DURATION_NS = 1000 };

/* After a fault in the context, every event gives its error. */
static outcome outcome_of_event(const timer *t, handle event) {
    visit v;
    entry e = context_enter(t->context, &v);
    if (e != ENTERED) return e == BUSY ? UNFINISHED : FAILED;
    int status = driver.cuEventQuery(event);
    context_leave(&v);
    return status == CUDA_SUCCESS ? SUCCEEDED : status == CUDA_ERROR_NOT_READY ? UNFINISHED : FAILED;
}

static bool is_ready(watch *core) {
    const timer *t = ((cuda_watch *)core)->timer;
    return outcome_of_event(t, t->before) != UNFINISHED;
}

static outcome outcome_of(watch *core) {
    const timer *t = ((cuda_watch *)core)->timer;
    return outcome_of_event(t, t->after);
}

static int64_t duration_ns(watch *core) {
    const cuda_watch *w = (cuda_watch *)core;
    visit v;
    float ms;
    if (!w->is_timed || context_enter(w->timer->context, &v) != ENTERED) return 0;
    bool is_known = !driver.cuEventElapsedTime(&ms, w->timer->before, w->timer->after) && ms > 0;
    context_leave(&v);
    return is_known ? max_ns(ms * 1e6 - w->idle_ns, LEAST_DURATION_NS) : 0;
}

static void release(watch *core) { timer_give_back(((cuda_watch *)core)->timer); }

static const watch_calls calls = {is_ready, outcome_of, duration_ns, NULL, release};

static void give_up(launch *l) {
    pthread_mutex_unlock(&l->queue->ordering);
    release(l->watch);
}

void watch_before(launch *l, stream_record *known, handle stream) {
    cuda_watch *w = (cuda_watch *)l->watch;
    w->core.calls = &calls;
    w->timer = timer_take(known->context);
    if (w->timer) {
        pthread_mutex_lock(&l->queue->ordering);
        bool is_recorded = !driver.cuEventRecord(w->timer->before, stream);
        w->core.queued_ns = now_ns();
        if (is_recorded) return;
        give_up(l);
    }
    launch_drop_watch(l);
}

/* If the first event is done already, the stream had run dry, and the host's time lies between the events too. */
void watch_after(launch *l, handle stream, bool is_enqueued) {
    cuda_watch *w = (cuda_watch *)l->watch;
    int64_t called_ns = now_ns();
    if (!is_enqueued || driver.cuEventRecord(w->timer->after, stream)) {
        give_up(l);
        if (is_enqueued) launch_drop_watch(l);
        return;
    }
    bool is_prompt = now_ns() - w->core.queued_ns < PROMPT_CALLS_NS, ran_dry = is_ready(&w->core);
    w->is_timed = is_prompt || !ran_dry;
    w->idle_ns = ran_dry ? called_ns - w->core.queued_ns : 0;
    w->core.queued_ns = called_ns;
    watcher_add(&w->core);
    pthread_mutex_unlock(&l->queue->ordering);
}
