/* The hot path. Each launch is counted into a slot: one kernel on one device, with sizes and integer arguments that
 * agree within 4%. Long launches, and a sample of the short ones, also go to the watcher. */
#include <inttypes.h>

#include "shim.h"

enum { MAX_ARGUMENTS = 32, ARGUMENT_BYTES = 16, MAX_VARIANTS = 512, BUFFERS = 4096 };
enum { LEAST_COST_NS = 20000, WATCH_EVERY_NS = 4000000, WATCH_AFTER_PAUSE_NS = 20000000 };
enum { UNTIMED_WATCHES = 4096, MAX_WATCHES = 16384 }; /* open at one time */

typedef struct {
    unsigned char size, bytes[ARGUMENT_BYTES];
    uint16_t magnitude;
    size_t buffer_bytes;
} argument;

typedef struct {
    record base;
    _Atomic int extra_references;
    _Atomic uint64_t identity, program; /* zero until the first launch */
    uint64_t magnitudes;                /* a hash of those of the arguments */
    argument arguments[MAX_ARGUMENTS];
} kernel_record;

typedef struct {
    record base;
    _Atomic int extra_references;
    _Atomic uint64_t device_id; /* zero until the fields below are filled */
    handle device, context;
    uint64_t properties;
    bool has_markers;
    pthread_mutex_t ordering; /* watches must reach the watcher in the order of the queue */
    int64_t unwatched_ns, watched_at_ns;
    unsigned bag_size;
    bag_entry bag[MAX_BAG];
} queue_record;

typedef struct {
    handle queue, kernel;
    unsigned dimensions;
    const size_t *offset, *global, *local;
    bool is_task;
} launch;

static records kernels = {.size = sizeof(kernel_record)}, queues = {.size = sizeof(queue_record)};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the slots and the queues' bags */
static struct {
    uint64_t key;
    uint32_t value;
} table[4 * MAX_SLOTS]; /* a launch's key gives its slot plus one; a kernel's gives how many slots it has */
static unsigned slot_count;
static struct {
    _Atomic(handle) buffer;
    _Atomic size_t bytes;
} buffers[BUFFERS]; /* a later buffer may push out an earlier one, whose size is then unknown */

/* Sixteen steps to each doubling. */
static unsigned magnitude(uint64_t value) {
    int shift = value < 32 ? 0 : 59 - __builtin_clzll(value);
    return 16 * shift + (value >> shift);
}

handle on_clCreateBuffer(const opencl *cl, handle context, uint64_t flags, size_t size, void *host, int *error) {
    handle buffer = cl->clCreateBuffer(context, flags, size, host, error);
    size_t place = mix(0, (uintptr_t)buffer) % BUFFERS;
    if (buffer) {
        buffers[place].bytes = size;
        buffers[place].buffer = buffer;
    }
    return buffer;
}

int on_clSetKernelArg(const opencl *cl, handle kernel, unsigned index, size_t size, const void *value) {
    int status = cl->clSetKernelArg(kernel, index, size, value);
    kernel_record *k = status || !value || index >= MAX_ARGUMENTS ? NULL : record_claim(&kernels, kernel);
    if (!k) return status;
    argument *a = &k->arguments[index];
    uint64_t number = 0;
    a->size = size <= ARGUMENT_BYTES ? size : 0;
    a->buffer_bytes = 0;
    if (size == 8) {
        memcpy(&number, value, 8);
        memcpy(a->bytes, value, 8);
        size_t place = mix(0, number) % BUFFERS;
        if (number && (uintptr_t)buffers[place].buffer == number) {
            a->buffer_bytes = buffers[place].bytes;
            number = 0;
        }
    } else if (size == 4) {
        memcpy(&number, value, 4);
        memcpy(a->bytes, value, 4);
    } else {
        memcpy(a->bytes, value, a->size);
    }
    /* Floats, negative numbers and pointers all lie above this, and rarely bound a loop. */
    unsigned now = number < 0x30000000 ? magnitude(number) : 0;
    if (now != a->magnitude) {
        k->magnitudes ^= mix(index, a->magnitude << 8) ^ mix(index, now << 8);
        a->magnitude = now;
    }
    return status;
}

int on_clRetainKernel(const opencl *cl, handle kernel) {
    int status = cl->clRetainKernel(kernel);
    kernel_record *k = status ? NULL : record_claim(&kernels, kernel);
    if (k) k->extra_references++;
    return status;
}

/* Forgotten before the release: after it, another thread may be given the same handle. */
int on_clReleaseKernel(const opencl *cl, handle kernel) {
    kernel_record *k = record_find(&kernels, kernel);
    if (k && k->extra_references-- <= 0) record_forget(k);
    return cl->clReleaseKernel(kernel);
}

handle on_clCloneKernel(const opencl *cl, handle kernel, int *error) {
    handle clone = cl->clCloneKernel(kernel, error);
    kernel_record *from = record_find(&kernels, kernel), *to = from ? record_claim(&kernels, clone) : NULL;
    if (to) {
        to->magnitudes = from->magnitudes;
        memcpy(to->arguments, from->arguments, sizeof to->arguments);
    }
    return clone;
}

int on_clRetainCommandQueue(const opencl *cl, handle queue) {
    int status = cl->clRetainCommandQueue(queue);
    queue_record *q = status ? NULL : record_claim(&queues, queue);
    if (q) q->extra_references++;
    return status;
}

int on_clReleaseCommandQueue(const opencl *cl, handle queue) {
    queue_record *q = record_find(&queues, queue);
    if (q && q->extra_references-- <= 0) record_forget(q);
    return cl->clReleaseCommandQueue(queue);
}

/* NULL for a handle that the driver does not know. */
static queue_record *know_queue(const opencl *cl, handle queue) {
    queue_record *q = record_find(&queues, queue);
    if (q && q->device_id) return q;
    handle device, context;
    uint64_t properties;
    char version[256] = "";
    if (!queue || cl->clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL) ||
        cl->clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL) ||
        cl->clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL) ||
        !(q = record_claim(&queues, queue)))
        return NULL;
    cl->clGetDeviceInfo(device, CL_DEVICE_VERSION, sizeof version - 1, version, NULL);
    uint64_t device_id = describe_device(cl, device);
    pthread_mutex_lock(&lock);
    if (!q->device_id) {
        q->device = device;
        q->context = context;
        q->properties = properties;
        q->has_markers = strcmp(version, "OpenCL 1.2") >= 0;
        pthread_mutex_init(&q->ordering, NULL);
        q->device_id = device_id;
    }
    pthread_mutex_unlock(&lock);
    return q;
}

static bool name_of(const opencl *cl, handle kernel, char name[static 1024]) {
    return kernel && !cl->clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, 1024, name, NULL);
}

static kernel_record *know_kernel(const opencl *cl, handle kernel, handle device) {
    kernel_record *k = record_find(&kernels, kernel);
    if (k && k->identity) return k;
    char name[1024];
    handle program;
    if (!name_of(cl, kernel, name) || cl->clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof program, &program, NULL) ||
        !(k = record_claim(&kernels, kernel)))
        return NULL;
    k->program = program_id(cl, program, device);
    k->identity = hash_bytes(k->program, name, strlen(name)) | 1;
    return k;
}

static uint32_t *look_up(uint64_t key, bool add) {
    size_t size = sizeof table / sizeof *table, place = (key |= 1) / 2 % size;
    while (table[place].key && table[place].key != key) place = (place + 1) % size;
    if (add) table[place].key = key;
    return &table[place].value;
}

static void add_sizes(text *message, const char *name, const launch *l, const size_t *sizes) {
    text_print(message, ",\"%s\":[", name);
    for (unsigned i = 0; sizes && i < l->dimensions; i++) text_print(message, "%s%zu", i ? "," : "", sizes[i]);
    text_add(message, "]", 1);
}

static void declare(const opencl *cl, unsigned slot, const launch *l, const kernel_record *k, const queue_record *q,
                    const settings *s) {
    char name[1024] = "";
    text message = {0};
    name_of(cl, l->kernel, name);
    text_print(&message, "{\"op\":\"slot\",\"id\":%u,\"program\":%" PRIu64 ",\"device\":%" PRIu64 ",\"name\":", slot,
               k->program, q->device_id);
    text_quote(&message, name);
    add_sizes(&message, "global", l, l->global);
    add_sizes(&message, "local", l, l->local);
    text_print(&message, ",\"arguments\":[");
    for (const argument *a = k->arguments; a < k->arguments + MAX_ARGUMENTS; a++) {
        text_add(&message, ",", a > k->arguments);
        if (a->buffer_bytes) {
            text_print(&message, "%zu", a->buffer_bytes);
            continue;
        }
        text_add(&message, "\"", 1);
        for (unsigned i = 0; i < a->size; i++) text_print(&message, "%02x", a->bytes[i]);
        text_add(&message, "\"", 1);
    }
    text_print(&message, "],\"settings\":");
    text_add(&message, s->json, strlen(s->json));
    text_add(&message, "}", 1);
    link_send(&message, NULL, 0, true);
}

/* With the lock held. A kernel whose arguments never repeat ends up in one slot. Negative when all are taken. */
static int slot_of(const opencl *cl, const launch *l, const kernel_record *k, const queue_record *q, const settings *s,
                   bool *is_new) {
    uint64_t kernel_key = mix(mix(k->identity, q->device_id), s->hash), key = mix(kernel_key, k->magnitudes);
    for (unsigned i = 0; i < l->dimensions; i++) key = mix(key, magnitude(l->global[i]));
    uint32_t found = *look_up(key, false);
    if (found) return found - 1;
    if (*look_up(kernel_key, false) >= MAX_VARIANTS || slot_count >= MAX_SLOTS / 2) key = mix(kernel_key, -1);
    if ((found = *look_up(key, false)) || slot_count == MAX_SLOTS) return (int)found - 1;
    ++*look_up(kernel_key, true);
    *look_up(key, true) = ++slot_count;
    declare(cl, slot_count - 1, l, k, q, s);
    *is_new = true;
    return slot_count - 1;
}

/* With the lock held. Either says that this launch is due to be watched, or puts it into the queue's bag. */
static bool is_due(queue_record *q, unsigned slot) {
    int64_t cost_ns = atomic_load_explicit(&slot_cost_ns[slot], memory_order_relaxed);
    unsigned open = atomic_load_explicit(&watches_open, memory_order_relaxed), place = 0;
    while (place < q->bag_size && q->bag[place].slot != slot) place++;
    if (!cost_ns) cost_ns = open < UNTIMED_WATCHES ? TIMED_NS : WATCH_EVERY_NS / 8;
    q->unwatched_ns += cost_ns < LEAST_COST_NS ? LEAST_COST_NS : cost_ns;
    if (open < MAX_WATCHES && (cost_ns >= TIMED_NS || q->unwatched_ns >= WATCH_EVERY_NS || place == MAX_BAG ||
                               clock_ns(CLOCK_MONOTONIC_COARSE) - q->watched_at_ns >= WATCH_AFTER_PAUSE_NS))
        return true;
    if (place == q->bag_size && place < MAX_BAG) q->bag[q->bag_size++] = (bag_entry){slot, 0};
    if (place < MAX_BAG) q->bag[place].count++;
    return false;
}

static int enqueue(const opencl *cl, const launch *l, WAIT_PARAMETERS) {
    if (l->is_task) return cl->clEnqueueTask(l->queue, l->kernel, waits, wait_list, event);
    return cl->clEnqueueNDRangeKernel(l->queue, l->kernel, l->dimensions, l->offset, l->global, l->local, waits,
                                      wait_list, event);
}

/* A marker shows when the predecessors on an in-order queue are done. On an out-of-order queue it would wait for
 * commands that the kernel does not, so there the wait list alone counts. The gate is one more event to wait for. */
static int enqueue_watched(const opencl *cl, const launch *l, queue_record *q, watch *w, bool gated, WAIT_PARAMETERS) {
    handle marker = NULL;
    if (waits) memcpy(w->needs, wait_list, waits * sizeof(handle));
    pthread_mutex_lock(&q->ordering);
    if (w->in_order && cl->clEnqueueMarkerWithWaitList(l->queue, 0, NULL, &marker)) marker = NULL;
    w->needs[waits] = w->gate = gated ? cl->clCreateUserEvent(q->context, NULL) : NULL;
    w->queued_ns = now_ns();
    int status = w->gate ? enqueue(cl, l, waits + 1, w->needs, &w->event) : enqueue(cl, l, waits, wait_list, &w->event);
    if (status) {
        if (marker) cl->clReleaseEvent(marker);
        if (w->gate) {
            cl->clSetUserEventStatus(w->gate, CL_COMPLETE);
            cl->clReleaseEvent(w->gate);
        }
        free(w);
    } else {
        for (w->need_count = 0; w->need_count < waits; w->need_count++) cl->clRetainEvent(w->needs[w->need_count]);
        if (marker) w->needs[w->need_count++] = marker;
        if (event) cl->clRetainEvent(*event = w->event);
        watcher_add(w);
        cl->clFlush(l->queue);
    }
    pthread_mutex_unlock(&q->ordering);
    return status;
}

static int on_launch(const opencl *cl, const launch *l, WAIT_PARAMETERS) {
    const settings *s = session_settings();
    bool plausible = l->global && l->dimensions - 1 < 3 && !waits == !wait_list, is_new = false;
    queue_record *q = plausible && link_is_up() ? know_queue(cl, l->queue) : NULL;
    kernel_record *k = q ? know_kernel(cl, l->kernel, q->device) : NULL;
    watch *w = NULL;
    int slot = -1;
    if (k) {
        pthread_mutex_lock(&lock);
        slot = slot_of(cl, l, k, q, s, &is_new);
        if (slot >= 0 && q->has_markers && (s->gated || is_due(q, slot)) &&
            (w = malloc(sizeof *w + (waits + 1ul) * sizeof(handle)))) {
            *w = (watch){.cl = cl,
                         .queue = l->queue,
                         .slot = slot,
                         .bag_size = q->bag_size,
                         .in_order = !(q->properties & CL_QUEUE_OUT_OF_ORDER),
                         .profiled = q->properties & CL_QUEUE_PROFILING};
            memcpy(w->bag, q->bag, q->bag_size * sizeof *q->bag);
            q->bag_size = q->unwatched_ns = 0;
            q->watched_at_ns = clock_ns(CLOCK_MONOTONIC_COARSE);
        }
        pthread_mutex_unlock(&lock);
    }
    if (is_new && s->strict) link_ask("analysed");
    if (session_refuses()) {
        free(w);
        return CL_INVALID_OPERATION;
    }
    int status =
        w ? enqueue_watched(cl, l, q, w, s->gated, waits, wait_list, event) : enqueue(cl, l, waits, wait_list, event);
    if (!status && slot >= 0) atomic_fetch_add_explicit(&launch_counts[slot], 1, memory_order_relaxed);
    return status;
}

int on_clEnqueueNDRangeKernel(const opencl *cl, handle queue, handle kernel, unsigned dimensions, const size_t *offset,
                              const size_t *global, const size_t *local, WAIT_PARAMETERS) {
    return on_launch(cl, &(launch){queue, kernel, dimensions, offset, global, local, false}, waits, wait_list, event);
}

int on_clEnqueueTask(const opencl *cl, handle queue, handle kernel, WAIT_PARAMETERS) {
    static const size_t one = 1;
    return on_launch(cl, &(launch){queue, kernel, 1, NULL, &one, &one, true}, waits, wait_list, event);
}

void launches_forget(bool slots_too) {
    records_clear(&kernels);
    records_clear(&queues);
    pthread_mutex_lock(&lock);
    if (slots_too && slot_count) {
        memset(table, 0, sizeof table);
        while (slot_count) slot_cost_ns[--slot_count] = 0;
    }
    pthread_mutex_unlock(&lock);
}

void launches_after_fork(void) { pthread_mutex_init(&lock, NULL); }
