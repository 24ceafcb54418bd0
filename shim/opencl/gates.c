/* A gate is a user event. By the specification, releasing any object but an event is undefined while a command waits
 * for a user event that is unset. So a release waits until every gate is open, and no gate is made during one. */
#include "opencl.h"

/* What a gate waits for may in turn wait for the releasing thread. After this long, gates are opened early. */
static const int64_t PATIENCE_NS = SECOND_NS;
enum { CHECK_NS = 100000, LEAST_PATIENCE_NS = SECOND_NS / 1000 };

/* A program that has made a release wait in vain may well do so in a loop. */
static _Atomic int64_t release_patience_ns = SECOND_NS;

/* Each side counts itself in and then looks for the other, so at least one of them sees the other. */
static _Atomic unsigned closed_gates, releases;

handle gate_create(const opencl *cl, handle context) {
    for (int64_t until_ns = now_ns() + PATIENCE_NS; releases && now_ns() < until_ns;) sleep_ns(CHECK_NS);
    closed_gates++;
    handle gate = releases ? NULL : cl->clCreateUserEvent(context, NULL);
    if (!gate) closed_gates--;
    return gate;
}

void gate_open(const opencl *cl, handle gate) {
    cl->clSetUserEventStatus(gate, CL_COMPLETE);
    closed_gates--;
    cl->clReleaseEvent(gate);
}

/* False once none has opened for too long. The link bounds the time that one may wait for the governor. */
static bool await_open_gates(void) {
    int64_t until_ns = NEVER;
    for (unsigned closed, before = 0; (closed = closed_gates); before = closed) {
        if (closed != before || watcher_awaits_governor) until_ns = now_ns() + release_patience_ns;
        if (now_ns() > until_ns) {
            release_patience_ns = max_ns(release_patience_ns / 4, LEAST_PATIENCE_NS);
            return false;
        }
        sleep_ns(CHECK_NS);
    }
    return true;
}

int release_past_gates(int (*release)(handle), handle object) {
    releases++;
    if (!await_open_gates()) watcher_open_gates();
    int status = release(object);
    releases--;
    return status;
}

#define AS_RELEASE_HOOK(name) \
    int on_##name(const opencl *cl, handle object) { return release_past_gates(cl->name, object); }
AS_RELEASE_HOOK(clReleaseContext)
AS_RELEASE_HOOK(clReleaseDevice)
AS_RELEASE_HOOK(clReleaseMemObject)
AS_RELEASE_HOOK(clReleaseProgram)
AS_RELEASE_HOOK(clReleaseSampler)

void gates_after_fork(void) { closed_gates = releases = 0; }
