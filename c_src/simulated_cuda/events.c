/* Events. One that was never recorded stands for no work. */
#include "driver.h"

void free_event(CUevent event) {
    drop_mark(event->mark);
    free_object(event);
}

static CUresult progress(CUevent event) {
    TRY(event->object.context->fault);
    return !event->mark || event->mark->reached_s ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult check_may_be_asked(CUevent event) {
    TRY(check_handle(event, EVENT));
    TRY(check_event_is_not_captured(event));
    return check_unsafe_call();
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER();
    REQUIRE(event);
    CUcontext context;
    TRY(current_context(&context));
    TRY(context->fault);
    *event = new_object(EVENT, sizeof **event, context);
    (*event)->has_timing = !(flags & CU_EVENT_DISABLE_TIMING);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    ENTER();
    TRY(check_handle(event, EVENT));
    free_event(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER();
    TRY(check_handle(event, EVENT));
    TRY(resolve_stream(&stream));
    if (event->object.context != stream->object.context) return CUDA_ERROR_INVALID_HANDLE;
    if (stream->capture) return capture_record(stream, event);
    TRY(prepare_stream(stream));
    drop_mark(event->mark);
    event->mark = queue_mark(stream->queue);
    event->capture_number = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER();
    if (flags) return CUDA_ERROR_NOT_SUPPORTED;
    TRY(check_handle(event, EVENT));
    TRY(resolve_stream(&stream));
    if (stream->capture || event->capture_number) return capture_wait(stream, event);
    TRY(prepare_stream(stream));
    if (event->mark) queue_wait(stream->queue, event->mark);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER();
    TRY(check_may_be_asked(event));
    return progress(event);
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER();
    TRY(check_may_be_asked(event));
    CUcontext context = event->object.context;
    if (event->mark) wait_for_mark(event->mark);
    return context->fault;
}

CUresult cuEventElapsedTime_v2(float *elapsed_ms, CUevent start, CUevent end) {
    ENTER();
    REQUIRE(elapsed_ms);
    TRY(check_may_be_asked(start));
    TRY(check_may_be_asked(end));
    bool are_timed = start->has_timing && start->mark && end->has_timing && end->mark;
    if (!are_timed || start->object.context != end->object.context) return CUDA_ERROR_INVALID_HANDLE;
    TRY(progress(start));
    TRY(progress(end));
    *elapsed_ms = (float)(1e3 * (end->mark->reached_s - start->mark->reached_s));
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *elapsed_ms, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(elapsed_ms, start, end);
}
