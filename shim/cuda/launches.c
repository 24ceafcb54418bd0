/* The hot path: CUDA's ways to launch a kernel or a graph. */
#include <inttypes.h>
#include <stdio.h>

#include "tap.h"

typedef struct {
    launch core;
    handle stream;
    const kernel_record *kernel;
    const graph_record *graph;
    size_t global_size[3], local_size[3];
} cuda_launch;

static const cuda_launch *launch_of(const launch_shape *shape) {
    return (const void *)((const char *)shape - offsetof(cuda_launch, core.shape));
}

static void describe_kernel(const launch_shape *shape, text *message) {
    const kernel_record *k = launch_of(shape)->kernel;
    slot_describe(message, API_CUDA, k->name ? k->program : k->identity, k->name ?: "unnamed kernel", NULL);
}

static void describe_graph(const launch_shape *shape, text *message) {
    const graph_record *g = launch_of(shape)->graph;
    char name[64];
    snprintf(name, sizeof name, "graph of %zu kernel%s (%08" PRIx64 ")", g->kernel_count,
             g->kernel_count == 1 ? "" : "s", g->identity >> 32);
    slot_describe(message, API_CUDA, g->identity, name, NULL);
}

/* A launch into a capturing stream runs nothing. Nor does one for which even this question is an error, unless the
 * driver knows no capture. */
static bool runs_now(handle stream) {
    int status, error = driver.cuStreamIsCapturing(stream, &status);
    return error ? error == CUDA_ERROR_NOT_FOUND : status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/* False for a launch that is only to be passed on. */
static inline bool prepare(cuda_launch *l, handle stream) {
    l->core = (launch){.slot = NO_SLOT, .watch_bytes = sizeof(cuda_watch)};
    l->stream = stream;
    return session_state != SESSION_OFF && runs_now(stream) && session_turns_on();
}

/* False if the launch must fail, under CLFREQ_STRICT=1. */
static inline bool begin(cuda_launch *l) {
    stream_record *stream = link_is_up && l->core.shape.kernel ? know_stream(l->stream) : NULL;
    if (stream)
        l->core.queue = &stream->state;
    else
        l->core.shape.kernel = 0;
    if (!launch_begin(&l->core)) return false;
    if (l->core.watch) watch_before(&l->core, stream, l->stream);
    return true;
}

static bool begin_kernel(cuda_launch *l, handle f, const launch_config *config, handle default_stream, void **values) {
    if (!prepare(l, config->stream ?: default_stream)) return true;
    if ((l->kernel = know_function(f))) {
        unsigned dimensions = config->grid[2] * config->block[2] > 1   ? 3
                              : config->grid[1] * config->block[1] > 1 ? 2
                                                                       : 1;
        for (unsigned i = 0; i < dimensions; i++) {
            l->local_size[i] = config->block[i];
            l->global_size[i] = l->local_size[i] * config->grid[i];
        }
        uint64_t counts = hash_of_counts(l->kernel, values);
        l->core.shape =
            (launch_shape){l->kernel->identity, counts, dimensions, l->global_size, l->local_size, describe_kernel};
    }
    return begin(l);
}

static bool begin_graph(cuda_launch *l, handle exec, handle stream) {
    if (!prepare(l, stream)) return true;
    if ((l->graph = know_graph(exec)))
        l->core.shape = (launch_shape){l->graph->identity, 0, 1, &l->graph->threads, NULL, describe_graph};
    return begin(l);
}

static inline int end(cuda_launch *l, int status) {
    if (l->core.watch) watch_after(&l->core, l->stream, status == CUDA_SUCCESS);
    launch_end(&l->core, status == CUDA_SUCCESS);
    return status;
}

int on_launch(cuLaunchKernel_call call, handle default_stream, handle f, SIZE_PARAMETERS, handle stream, void **values,
              void **extra) {
    cuda_launch l;
    launch_config config = {.grid = {gx, gy, gz}, .block = {bx, by, bz}, .stream = stream};
    if (!begin_kernel(&l, f, &config, default_stream, values)) return CUDA_ERROR_NOT_PERMITTED;
    return end(&l, call(f, SIZE_ARGUMENTS, stream, values, extra));
}

int on_cooperative_launch(cuLaunchCooperativeKernel_call call, handle default_stream, handle f, SIZE_PARAMETERS,
                          handle stream, void **values) {
    cuda_launch l;
    launch_config config = {.grid = {gx, gy, gz}, .block = {bx, by, bz}, .stream = stream};
    if (!begin_kernel(&l, f, &config, default_stream, values)) return CUDA_ERROR_NOT_PERMITTED;
    return end(&l, call(f, SIZE_ARGUMENTS, stream, values));
}

int on_extended_launch(cuLaunchKernelEx_call call, handle default_stream, const launch_config *config, handle f,
                       void **values, void **extra) {
    cuda_launch l;
    if (!config) return call(config, f, values, extra);
    if (!begin_kernel(&l, f, config, default_stream, values)) return CUDA_ERROR_NOT_PERMITTED;
    return end(&l, call(config, f, values, extra));
}

int on_graph_launch(cuGraphLaunch_call call, handle default_stream, handle exec, handle stream) {
    cuda_launch l;
    if (!begin_graph(&l, exec, stream ?: default_stream)) return CUDA_ERROR_NOT_PERMITTED;
    return end(&l, call(exec, stream));
}
