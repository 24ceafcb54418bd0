/* The hot path: OpenCL's two ways to launch a kernel. */
#include "opencl.h"

static void describe(const launch_shape *shape, text *message) {
    const opencl_launch *l = (const void *)((const char *)shape - offsetof(opencl_launch, core.shape));
    char name[NAME_BYTES] = "";
    get_kernel_name(l->cl, l->kernel, name);
    slot_describe(message, API_OPENCL, l->known->program, name, &l->known->arguments);
}

/* Any other launch goes to the driver untouched, which has an error code for it. */
static bool is_plausible(const launch_shape *shape, unsigned waits, const handle *wait_list) {
    bool has_sizes = shape->global_size && shape->dimensions >= 1 && shape->dimensions <= 3;
    return has_sizes && (waits > 0) == (wait_list != NULL);
}

static inline int on_launch(opencl_launch *l, WAIT_PARAMETERS) {
    bool is_seen = link_is_up && is_plausible(&l->core.shape, waits, wait_list);
    queue_record *queue = is_seen ? know_queue(l->cl, l->queue) : NULL;
    kernel_record *kernel = queue ? know_kernel(l->cl, l->kernel, queue->device) : NULL;
    if (kernel) {
        l->known = kernel;
        l->core.shape.kernel = kernel->identity;
        l->core.shape.arguments_hash = kernel->arguments.hash;
        l->core.shape.describe = describe;
        l->core.queue = &queue->state;
        l->core.watch_bytes = sizeof(opencl_watch) + (waits + 1ul) * sizeof(handle);
    }
    if (!launch_begin(&l->core)) return CL_INVALID_OPERATION;
    int status =
        l->core.watch ? enqueue_watched(l, queue, waits, wait_list, event) : enqueue(l, waits, wait_list, event);
    launch_end(&l->core, status == CL_SUCCESS);
    return status;
}

int on_clEnqueueNDRangeKernel(const opencl *cl, handle queue, handle kernel, unsigned dimensions, const size_t *offset,
                              const size_t *global, const size_t *local, WAIT_PARAMETERS) {
    launch_shape shape = {.dimensions = dimensions, .global_size = global, .local_size = local};
    opencl_launch l = {.core.shape = shape, .cl = cl, .queue = queue, .kernel = kernel, .offset = offset};
    return on_launch(&l, waits, wait_list, event);
}

int on_clEnqueueTask(const opencl *cl, handle queue, handle kernel, WAIT_PARAMETERS) {
    static const size_t one = 1;
    launch_shape shape = {.dimensions = 1, .global_size = &one, .local_size = &one};
    opencl_launch l = {.core.shape = shape, .cl = cl, .queue = queue, .kernel = kernel, .is_task = true};
    return on_launch(&l, waits, wait_list, event);
}
