/* The ways to launch a kernel. */
#include "driver.h"

enum { MAX_BLOCK_THREADS = 1024 };

/* The first parameter, if it could be a pointer. */
static CUresult read_counter(launch *launch, void **parameters, void **extra) {
    REQUIRE(!parameters || !extra);
    if (!launch->entry->parameter_count) return CUDA_SUCCESS;
    const void *first = parameters ? parameters[0] : NULL;
    for (; extra && extra[0]; extra += 2)
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) first = extra[1];
    REQUIRE(first);
    if (launch->entry->sizes[0] == sizeof launch->counter) memcpy(&launch->counter, first, sizeof launch->counter);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    ENTER();
    TRY(resolve_stream(&stream));
    launch launch = {function, stream->object.context, .grid = {grid_x, grid_y, grid_z},
                     .block = {block_x, block_y, block_z}, .shared_bytes = shared_bytes};
    TRY(entry_to_launch(function, launch.context, &launch.entry));
    double threads = (double)block_x * block_y * block_z;
    REQUIRE(grid_x && grid_y && grid_z && threads > 0 && threads <= MAX_BLOCK_THREADS);
    TRY(read_counter(&launch, parameters, extra));
    if (stream->capture) return capture_launch(stream, &launch);
    wait_for_room(stream->queue);
    TRY(prepare_stream(stream));
    queue_kernel(stream->queue, &launch);
    return CUDA_SUCCESS;
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                   CUstream stream, void **parameters) {
    return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, parameters,
                          NULL);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    REQUIRE(c && (c->attrs || !c->numAttrs));
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                          c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuLaunchKernel_v2(void **parameters, const CUlaunchConfig *config, CUfunction function) {
    return cuLaunchKernelEx(config, function, parameters, NULL);
}
