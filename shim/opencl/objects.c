/* Kernels, buffers and queues. A record is forgotten before its object's last release: after that, another thread may
 * be given the same handle. */
#include "opencl.h"

static records kernels = {.size = sizeof(kernel_record)}, queues = {.size = sizeof(queue_record)};
static pthread_mutex_t starting_queue = PTHREAD_MUTEX_INITIALIZER;

handle on_clCreateBuffer(const opencl *cl, handle context, uint64_t flags, size_t size, void *host, int *error) {
    handle buffer = cl->clCreateBuffer(context, flags, size, host, error);
    if (buffer) arguments_note_buffer(buffer, size);
    return buffer;
}

/* Kernels. */

int on_clSetKernelArg(const opencl *cl, handle kernel, unsigned index, size_t size, const void *value) {
    int status = cl->clSetKernelArg(kernel, index, size, value);
    if (status || !value) return status;
    kernel_record *k = record_find(&kernels, kernel);
    if (!k) k = record_claim(&kernels, kernel);
    if (k) arguments_set(&k->arguments, index, size, value);
    return CL_SUCCESS;
}

int on_clRetainKernel(const opencl *cl, handle kernel) {
    int status = cl->clRetainKernel(kernel);
    kernel_record *k = status ? NULL : record_claim(&kernels, kernel);
    if (k) k->extra_references++;
    return status;
}

int on_clReleaseKernel(const opencl *cl, handle kernel) {
    kernel_record *k = record_find(&kernels, kernel);
    if (k && k->extra_references-- <= 0) record_forget(k);
    return release_past_gates(cl->clReleaseKernel, kernel);
}

handle on_clCloneKernel(const opencl *cl, handle kernel, int *error) {
    handle clone = cl->clCloneKernel(kernel, error);
    kernel_record *original = record_find(&kernels, kernel);
    kernel_record *copy = original ? record_claim(&kernels, clone) : NULL;
    if (copy) copy->arguments = original->arguments;
    return clone;
}

bool get_kernel_name(const opencl *cl, handle kernel, char name[static NAME_BYTES]) {
    return kernel && !cl->clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, NAME_BYTES, name, NULL);
}

__attribute__((noinline)) static kernel_record *learn_kernel(const opencl *cl, handle kernel, handle device) {
    char name[NAME_BYTES];
    handle program;
    if (!get_kernel_name(cl, kernel, name)) return NULL;
    if (cl->clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof program, &program, NULL)) return NULL;
    kernel_record *k = record_claim(&kernels, kernel);
    if (!k) return NULL;
    k->program = program_id(cl, program, device);
    k->identity = hash_bytes(k->program, name, strlen(name)) | 1;
    return k;
}

kernel_record *know_kernel(const opencl *cl, handle kernel, handle device) {
    kernel_record *k = record_find(&kernels, kernel);
    return k && k->identity ? k : learn_kernel(cl, kernel, device);
}

/* Queues. */

int on_clRetainCommandQueue(const opencl *cl, handle queue) {
    int status = cl->clRetainCommandQueue(queue);
    queue_record *q = status ? NULL : record_claim(&queues, queue);
    if (q) q->extra_references++;
    return status;
}

int on_clReleaseCommandQueue(const opencl *cl, handle queue) {
    queue_record *q = record_find(&queues, queue);
    if (q && q->extra_references-- <= 0) record_forget(q);
    return release_past_gates(cl->clReleaseCommandQueue, queue);
}

static bool has_markers(const opencl *cl, handle device) {
    char version[256] = "";
    cl->clGetDeviceInfo(device, CL_DEVICE_VERSION, sizeof version - 1, version, NULL);
    return strcmp(version, "OpenCL 1.2") >= 0;
}

__attribute__((noinline)) static queue_record *learn_queue(const opencl *cl, handle queue) {
    handle device, context;
    uint64_t properties;
    if (!queue || cl->clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL) ||
        cl->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL) ||
        cl->clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL))
        return NULL;
    queue_record *q = record_claim(&queues, queue);
    if (!q) return NULL;
    queue_traits traits = {
        .in_order = !(properties & CL_QUEUE_OUT_OF_ORDER),
        .can_be_watched = has_markers(cl, device),
        .can_be_gated = true,
    };
    uint64_t device_id = describe_device(cl, device);
    pthread_mutex_lock(&starting_queue);
    if (!q->state.id) {
        q->device = device;
        q->context = context;
        q->is_profiled = properties & CL_QUEUE_PROFILING;
        queue_start(&q->state, device_id, traits);
    }
    pthread_mutex_unlock(&starting_queue);
    return q;
}

queue_record *know_queue(const opencl *cl, handle queue) {
    queue_record *q = record_find(&queues, queue);
    return q && q->state.id ? q : learn_queue(cl, queue);
}

void objects_forget(void) {
    records_clear(&kernels);
    records_clear(&queues);
}

void objects_after_fork(void) { pthread_mutex_init(&starting_queue, NULL); }
