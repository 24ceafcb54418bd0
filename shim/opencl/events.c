/* A watched launch, in OpenCL's events. A marker shows when its predecessors on an in-order queue are done. On an
 * out-of-order queue a marker would wait for commands that the kernel does not, so there the wait list alone counts.
 * A gate is added to the wait list. */
#include "opencl.h"

/* Negative for a command that failed, and for one that cannot be asked. */
static int status_of(const opencl *cl, handle event) {
    int status;
    return cl->clGetEventInfo(event, CL_EVENT_STATUS, sizeof status, &status, NULL) ? -1 : status;
}

static bool is_ready(watch *core) {
    opencl_watch *w = (opencl_watch *)core;
    while (w->needs_done < w->need_count && status_of(w->cl, w->needs[w->needs_done]) <= CL_COMPLETE) w->needs_done++;
    return w->needs_done == w->need_count;
}

static outcome outcome_of(watch *core) {
    opencl_watch *w = (opencl_watch *)core;
    int status = status_of(w->cl, w->event);
    if (status > CL_COMPLETE) return UNFINISHED;
    return status == CL_COMPLETE ? SUCCEEDED : FAILED;
}

static int64_t duration_ns(watch *core) {
    opencl_watch *w = (opencl_watch *)core;
    uint64_t began, ended;
    if (!w->is_profiled) return 0;
    if (w->cl->clGetEventProfilingInfo(w->event, CL_PROFILING_START, sizeof began, &began, NULL)) return 0;
    if (w->cl->clGetEventProfilingInfo(w->event, CL_PROFILING_END, sizeof ended, &ended, NULL)) return 0;
    return began < ended ? ended - began : 0;
}

static void open_gate(watch *core) {
    opencl_watch *w = (opencl_watch *)core;
    gate_open(w->cl, w->gate);
}

static void release(watch *core) {
    opencl_watch *w = (opencl_watch *)core;
    for (unsigned i = 0; i < w->need_count; i++) w->cl->clReleaseEvent(w->needs[i]);
    w->cl->clReleaseEvent(w->event);
}

static const watch_calls calls = {is_ready, outcome_of, duration_ns, open_gate, release};

static handle enqueue_marker(const opencl *cl, handle queue) {
    handle marker = NULL;
    return cl->clEnqueueMarkerWithWaitList(queue, 0, NULL, &marker) ? NULL : marker;
}

/* The last place in `needs` holds the gate during the enqueue, and the marker after it. */
int enqueue_watched(const opencl_launch *l, queue_record *queue, WAIT_PARAMETERS) {
    const opencl *cl = l->cl;
    opencl_watch *w = (opencl_watch *)l->core.watch;
    w->core.calls = &calls;
    w->cl = cl;
    w->needs_done = 0;
    w->is_profiled = queue->is_profiled;
    if (waits) memcpy(w->needs, wait_list, waits * sizeof(handle));

    pthread_mutex_lock(&queue->state.ordering);
    handle marker = queue->state.traits.in_order ? enqueue_marker(cl, l->queue) : NULL;
    w->gate = l->core.wants_gate ? gate_create(cl, queue->context) : NULL;
    w->needs[waits] = w->gate;
    w->core.is_gated = w->gate != NULL;
    w->core.queued_ns = now_ns();
    int status = w->gate ? enqueue(l, waits + 1, w->needs, &w->event) : enqueue(l, waits, wait_list, &w->event);
    if (status == CL_SUCCESS) {
        for (w->need_count = 0; w->need_count < waits; w->need_count++) cl->clRetainEvent(w->needs[w->need_count]);
        if (marker) w->needs[w->need_count++] = marker;
        if (event) {
            cl->clRetainEvent(w->event);
            *event = w->event;
        }
        watcher_add(&w->core);
        cl->clFlush(l->queue);
    } else {
        if (marker) cl->clReleaseEvent(marker);
        if (w->gate) open_gate(&w->core);
    }
    pthread_mutex_unlock(&queue->state.ordering);
    return status;
}
