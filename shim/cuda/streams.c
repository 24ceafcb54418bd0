#include "tap.h"

static records streams = {.size = sizeof(stream_record)};
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

static const queue_traits TRAITS = {.in_order = true, .can_be_watched = true, .is_timed_exactly = true};

static bool is_current(const stream_record *s) { return s && s->state.id && context_lives(s->context); }

/* A record that has outlived its context is of another stream with the same handle. */
__attribute__((noinline)) static stream_record *learn_stream(handle key, handle stream, handle context) {
    if (!context && driver.cuStreamGetCtx(stream, &context)) return NULL;
    context_ref c = know_context(context);
    if (!c.record) return NULL;
    uint64_t device = announce_device(c.record->device);
    pthread_mutex_lock(&starting);
    stream_record *s = record_find(&streams, key);
    if (!is_current(s)) {
        record_forget(s);
        if ((s = record_claim(&streams, key))) {
            s->context = c;
            queue_start(&s->state, device, TRAITS);
        }
    }
    pthread_mutex_unlock(&starting);
    return s;
}

/* Each context has a legacy stream, and a stream for each thread. Their keys are odd, which no handle is. */
stream_record *know_stream(handle stream) {
    handle key = stream, context = NULL;
    if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
        if (driver.cuCtxGetCurrent(&context) || !context) return NULL;
        uintptr_t thread = stream == CU_STREAM_PER_THREAD ? (uintptr_t)pthread_self() : 0;
        key = (handle)(uintptr_t)(mix(mix(0, (uintptr_t)context), thread) | 1);
    }
    stream_record *s = record_find(&streams, key);
    return is_current(s) ? s : learn_stream(key, stream, context);
}

/* Forgotten first: after the call, another thread may be given the same handle. */
int on_stream_destroy(cuStreamDestroy_call destroy, handle stream) {
    record_forget(record_find(&streams, stream));
    return destroy(stream);
}

void streams_forget(void) { records_clear(&streams); }

void streams_after_fork(void) { pthread_mutex_init(&starting, NULL); }
