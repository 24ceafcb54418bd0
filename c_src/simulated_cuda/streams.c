/* Streams, and the order that the legacy stream imposes on the blocking ones. */
#include "driver.h"

CUstream new_stream(CUcontext context, bool is_blocking) {
    CUstream stream = new_object(STREAM, sizeof *stream, context);
    stream->queue = new_queue(context);
    stream->is_blocking = is_blocking;
    return stream;
}

void free_stream(CUstream stream) {
    abandon_capture(stream);
    abandon_queue(stream->queue);
    free_object(stream);
}

static CUstream per_thread_stream(CUcontext context) {
    EACH(CUstream, stream, STREAM) {
        if (stream->object.context == context && stream->thread == this_thread()) return stream;
    }
    CUstream stream = new_stream(context, true);
    stream->thread = this_thread();
    return stream;
}

static bool is_special(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUresult resolve_stream(CUstream *stream) {
    if (!is_special(*stream)) return check_handle(*stream, STREAM);
    CUcontext context;
    TRY(current_context(&context));
    *stream = *stream == CU_STREAM_PER_THREAD ? per_thread_stream(context) : context->legacy;
    return CUDA_SUCCESS;
}

static void come_after(CUstream stream, CUstream earlier) {
    if (is_idle(earlier->queue)) return;
    mark *end = queue_mark(earlier->queue);
    queue_wait(stream->queue, end);
    drop_mark(end);
}

CUresult prepare_stream(CUstream stream) {
    CUcontext context = stream->object.context;
    TRY(context->fault);
    if (stream->is_blocking) come_after(stream, context->legacy);
    if (stream != context->legacy) return CUDA_SUCCESS;
    TRY(check_legacy_stream_is_usable(context));
    EACH(CUstream, other, STREAM) {
        if (other->object.context == context && other->is_blocking) come_after(stream, other);
    }
    return CUDA_SUCCESS;
}

CUresult finish_stream(CUstream stream) {
    CUcontext context = stream->object.context;
    TRY(check_stream_is_not_captured(stream));
    TRY(check_unsafe_call());
    TRY(prepare_stream(stream));
    mark *end = queue_mark(stream->queue);
    wait_for_mark(end);
    drop_mark(end);
    return context->fault;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER();
    REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING);
    CUcontext context;
    TRY(current_context(&context));
    TRY(context->fault);
    *stream = new_stream(context, flags != CU_STREAM_NON_BLOCKING);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER();
    if (is_special(stream)) return CUDA_ERROR_INVALID_HANDLE;
    TRY(check_handle(stream, STREAM));
    free_stream(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER();
    REQUIRE(context);
    TRY(resolve_stream(&stream));
    *context = stream->object.context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    if (green) *green = NULL;
    return cuStreamGetCtx(stream, context);
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER();
    TRY(resolve_stream(&stream));
    TRY(check_stream_is_not_captured(stream));
    TRY(check_unsafe_call());
    TRY(stream == stream->object.context->legacy ? prepare_stream(stream) : stream->object.context->fault);
    return is_idle(stream->queue) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER();
    TRY(resolve_stream(&stream));
    return finish_stream(stream);
}
