/* Device memory is the host's. A copy waits for its stream, and takes no time. */
#include "driver.h"

typedef struct {
    object object;
    char *start;
    size_t bytes;
} allocation;

void *host_address(CUcontext context, CUdeviceptr address, size_t bytes) {
    EACH(allocation *, a, MEMORY) {
        CUdeviceptr offset = address - (uintptr_t)a->start;
        if (a->object.context == context && offset < a->bytes && bytes <= a->bytes - offset) return a->start + offset;
    }
    return NULL;
}

static void release(allocation *old) {
    free(old->start);
    free_object(old);
}

void free_memory(CUcontext context) {
    EACH(allocation *, a, MEMORY) {
        if (a->object.context == context) release(a);
    }
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ENTER();
    REQUIRE(address && bytes);
    CUcontext context;
    TRY(current_context(&context));
    TRY(check_unsafe_call());
    TRY(context->fault);
    char *start = calloc(1, bytes);
    if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
    allocation *made = new_object(MEMORY, sizeof *made, context);
    made->start = start, made->bytes = bytes;
    *address = (uintptr_t)start;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER();
    TRY(check_unsafe_call());
    EACH(allocation *, a, MEMORY) {
        if ((uintptr_t)a->start != address) continue;
        wait_for_context(a->object.context);
        release(a);
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_VALUE;
}

/* One of `to` and `from` is null, and stands for the device's memory. */
static CUresult copy(CUstream stream, CUdeviceptr address, void *to, const void *from, size_t bytes) {
    ENTER();
    TRY(resolve_stream(&stream));
    TRY(finish_stream(stream));
    void *on_device = host_address(stream->object.context, address, bytes);
    REQUIRE(on_device && (to || from));
    memcpy(to ? to : on_device, from ? from : on_device, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) {
    return copy(CU_STREAM_LEGACY, to, NULL, from, bytes);
}
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    return copy(CU_STREAM_LEGACY, from, to, NULL, bytes);
}
CUresult cuMemcpyHtoD_v2_ptds(CUdeviceptr to, const void *from, size_t bytes) {
    return copy(CU_STREAM_PER_THREAD, to, NULL, from, bytes);
}
CUresult cuMemcpyDtoH_v2_ptds(void *to, CUdeviceptr from, size_t bytes) {
    return copy(CU_STREAM_PER_THREAD, from, to, NULL, bytes);
}
