/* Primary and created contexts, and each thread's stack of them. */
#include "driver.h"

enum { MAX_DEPTH = 32 };
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

static CUcontext top(void) { return depth ? stack[depth - 1] : NULL; }

CUresult current_context(CUcontext *context) {
    *context = top();
    if (!*context) return CUDA_ERROR_INVALID_CONTEXT;
    return (*context)->is_active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult check_context(CUcontext context) {
    return check_handle(context, CONTEXT) ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

/* Null stands for the current one. */
static CUresult resolve_context(CUcontext *context) {
    if (!*context) return current_context(context);
    TRY(check_context(*context));
    return (*context)->is_active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUcontext new_context(CUdevice device) {
    CUcontext context = new_object(CONTEXT, sizeof *context, NULL);
    context->device = device;
    return context;
}

static void activate(CUcontext context) {
    if (context->is_active) return;
    context->is_active = true;
    context->fault = CUDA_SUCCESS;
    context->legacy = new_stream(context, false);
}

static void deactivate(CUcontext context) {
    if (!context || !context->is_active) return;
    wait_for_context(context);
    context->is_active = false;
    EACH(CUstream, stream, STREAM) {
        if (stream->object.context == context) free_stream(stream);
    }
    EACH(CUevent, event, EVENT) {
        if (event->object.context == context) free_event(event);
    }
    unload_modules(context);
    free_memory(context);
}

static CUresult push(CUcontext context) {
    if (depth == MAX_DEPTH) misuse("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    REQUIRE(context);
    TRY(check_device(device));
    if (!devices[device].primary) devices[device].primary = new_context(device);
    *context = devices[device].primary;
    (*context)->retains++;
    activate(*context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER();
    TRY(check_device(device));
    CUcontext context = devices[device].primary;
    if (!context || !context->retains) return CUDA_ERROR_INVALID_CONTEXT;
    if (!--context->retains) deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER();
    TRY(check_device(device));
    deactivate(devices[device].primary);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    ENTER();
    REQUIRE(flags && is_active);
    TRY(check_device(device));
    *flags = 0;
    *is_active = devices[device].primary && devices[device].primary->is_active;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    (void)flags;
    ENTER();
    REQUIRE(context);
    TRY(check_device(device));
    *context = new_context(device);
    activate(*context);
    return push(*context);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *limits, int count, unsigned flags, CUdevice device) {
    (void)limits, (void)count;
    return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *options, unsigned flags, CUdevice device) {
    (void)options;
    return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    ENTER();
    REQUIRE(context);
    TRY(check_context(context));
    if (context == devices[context->device].primary) return CUDA_ERROR_INVALID_CONTEXT;
    deactivate(context);
    free_object(context);
    if (top() == context) depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER();
    REQUIRE(context);
    TRY(check_context(context));
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER();
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = top();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    if (context) TRY(check_context(context));
    if (depth) depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER();
    REQUIRE(context);
    *context = top();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    ENTER();
    REQUIRE(device);
    TRY(resolve_context(&context));
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    ENTER();
    TRY(resolve_context(&context));
    TRY(check_context_is_not_captured(context));
    wait_for_context(context);
    return context->fault;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }
CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }
