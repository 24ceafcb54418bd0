/* Stream capture, and each way to invalidate it. */
#include "driver.h"

struct capture {
    unsigned number, thread, stream_count;
    CUstreamCaptureMode mode;
    CUstream origin;
    CUgraph graph;
    frontier all;
    bool is_invalid;
    capture *next;
};

static capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUresult invalidate(capture *capture, CUresult why) {
    capture->is_invalid = true;
    return why;
}

static CUresult check_valid(const capture *capture) {
    return capture->is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static capture *capture_of(CUevent event) {
    capture *found = captures;
    while (found && found->number != event->capture_number) found = found->next;
    return found;
}

static bool forbids_unsafe_calls(const capture *c) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || c->mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    bool are_both_global = thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && c->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    return are_both_global || c->thread == this_thread();
}

CUresult check_unsafe_call(void) {
    CUresult result = CUDA_SUCCESS;
    for (capture *c = captures; c; c = c->next)
        if (forbids_unsafe_calls(c)) result = invalidate(c, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult check_stream_is_not_captured(CUstream stream) {
    return stream->capture ? invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

CUresult check_event_is_not_captured(CUevent event) {
    if (capture_of(event)) invalidate(capture_of(event), CUDA_ERROR_CAPTURED_EVENT);
    return event->capture_number ? CUDA_ERROR_CAPTURED_EVENT : CUDA_SUCCESS;
}

CUresult check_context_is_not_captured(CUcontext context) {
    CUresult result = CUDA_SUCCESS;
    EACH(CUstream, stream, STREAM) {
        if (stream->object.context == context && stream->capture) result = check_stream_is_not_captured(stream);
    }
    return result;
}

static bool holds_up_legacy_stream(CUstream stream, CUcontext context) {
    return stream->capture && stream->is_blocking && stream->object.context == context;
}

CUresult check_legacy_stream_is_usable(CUcontext context) {
    CUresult result = CUDA_SUCCESS;
    EACH(CUstream, stream, STREAM) {
        if (holds_up_legacy_stream(stream, context))
            result = invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    return result;
}

static void join(CUstream stream, capture *capture) {
    if (capture->stream_count == MAX_CAPTURED_STREAMS) misuse("a capture has more streams than can be simulated");
    stream->capture = capture;
    stream->place = capture->stream_count++;
    stream->frontier = (frontier){0};
}

CUresult capture_launch(CUstream stream, const launch *launch) {
    TRY(check_valid(stream->capture));
    add_kernel_node(stream->capture->graph, launch);
    stream->frontier.nodes[stream->place] = ++stream->capture->all.nodes[stream->place];
    return CUDA_SUCCESS;
}

CUresult capture_record(CUstream stream, CUevent event) {
    TRY(check_valid(stream->capture));
    event->capture_number = stream->capture->number;
    event->frontier = stream->frontier;
    return CUDA_SUCCESS;
}

CUresult capture_wait(CUstream stream, CUevent event) {
    capture *source = capture_of(event);
    if (!source && !stream->capture) return CUDA_ERROR_CAPTURED_EVENT;
    if (!source && !event->mark && !event->capture_number) return CUDA_SUCCESS;
    if (!source) return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    TRY(check_valid(source));
    if (stream == stream->object.context->legacy) return invalidate(source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) join(stream, source);
    if (stream->capture != source)
        return invalidate(source, invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    for (unsigned i = 0; i < source->stream_count; i++)
        if (event->frontier.nodes[i] > stream->frontier.nodes[i]) stream->frontier.nodes[i] = event->frontier.nodes[i];
    return CUDA_SUCCESS;
}

/* Frees it, but for its graph. */
static CUgraph end(capture *ended) {
    EACH(CUstream, stream, STREAM) {
        if (stream->capture == ended) stream->capture = NULL;
    }
    capture **link = &captures;
    while (*link != ended) link = &(*link)->next;
    *link = ended->next;
    CUgraph graph = ended->graph;
    free(ended);
    return graph;
}

void abandon_capture(CUstream stream) {
    if (stream->capture && stream->capture->origin == stream) free_graph(end(stream->capture));
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    static unsigned count;
    ENTER();
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    TRY(resolve_stream(&stream));
    if (stream == stream->object.context->legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    capture *begun = zeroed(sizeof *begun);
    *begun = (capture){++count, this_thread(), .mode = mode, .origin = stream, .graph = new_graph(), .next = captures};
    captures = begun;
    join(stream, begun);
    return CUDA_SUCCESS;
}

static CUresult outcome(const capture *c) {
    if (c->mode != CU_STREAM_CAPTURE_MODE_RELAXED && c->thread != this_thread())
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    TRY(check_valid(c));
    return memcmp(&c->origin->frontier, &c->all, sizeof c->all) ? CUDA_ERROR_STREAM_CAPTURE_UNJOINED : CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER();
    REQUIRE(graph);
    *graph = NULL;
    TRY(resolve_stream(&stream));
    if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    if (stream->capture->origin != stream) return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult result = outcome(stream->capture);
    if (result)
        abandon_capture(stream);
    else
        *graph = end(stream->capture);
    return result;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER();
    REQUIRE(status);
    TRY(resolve_stream(&stream));
    CUcontext context = stream->object.context;
    if (stream == context->legacy) {
        EACH(CUstream, other, STREAM) {
            if (holds_up_legacy_stream(other, context)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
        }
    }
    if (!stream->capture)
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
    else
        *status = stream->capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER();
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
