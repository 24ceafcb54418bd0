/* The tap for OpenCL. `abi.h` lists the calls that it intercepts, and each has a hook named on_<call>.
 *
 * Each file calls only those below it, and the core:
 *
 *   routes     the ways into a process, which all end at the hooks
 *   launches   the hooks that launch a kernel
 *   events     how a watched launch is enqueued and followed
 *   objects    the hooks that keep track of kernels, their arguments, buffers and queues
 *   gates      user events that hold a launch back, and the releases that must wait for them
 *   programs   the hooks that tell the governor of devices, sources and binaries
 *
 * `proxy/` is a library of its own, which stands in for a loader that ignores layers. */
#pragma once
#include <stdlib.h>
#include <string.h>

#include "../core/core.h"
#include "abi.h"

#define API_OPENCL "opencl"

/* programs.c */
uint64_t describe_device(const opencl *, handle device); /* returns its id, after telling the governor once */
uint64_t program_id(const opencl *, handle program, handle device);
void adopt_source(const opencl *, handle program, const char *source, size_t length, const char *options);
void programs_forget(bool is_new_governor);

/* gates.c */
handle gate_create(const opencl *, handle context); /* NULL if the launch must go without */
void gate_open(const opencl *, handle gate);
int release_past_gates(int (*release)(handle), handle object);
void gates_after_fork(void);

/* objects.c */
enum { NAME_BYTES = 1024 };

typedef struct {
    record base;
    _Atomic int extra_references;
    _Atomic uint64_t identity; /* a hash of its program and name; zero until its first launch */
    _Atomic uint64_t program;  /* as the governor knows it */
    arguments arguments;
} kernel_record;

typedef struct {
    record base;
    _Atomic int extra_references;
    handle device, context;
    bool is_profiled;
    queue_state state;
} queue_record;

/* NULL for a handle that the driver does not know. */
queue_record *know_queue(const opencl *, handle queue);
kernel_record *know_kernel(const opencl *, handle kernel, handle device);
bool get_kernel_name(const opencl *, handle kernel, char name[static NAME_BYTES]);
void objects_forget(void);
void objects_after_fork(void);

/* events.c */
typedef struct {
    launch core;
    const opencl *cl;
    handle queue, kernel;
    const kernel_record *known;
    const size_t *offset;
    bool is_task;
} opencl_launch;

static inline int enqueue(const opencl_launch *l, WAIT_PARAMETERS) {
    const launch_shape *shape = &l->core.shape;
    if (l->is_task) return l->cl->clEnqueueTask(l->queue, l->kernel, waits, wait_list, event);
    return l->cl->clEnqueueNDRangeKernel(l->queue, l->kernel, shape->dimensions, l->offset, shape->global_size,
                                         shape->local_size, waits, wait_list, event);
}

typedef struct {
    watch core;
    const opencl *cl;
    handle event, gate;
    bool is_profiled;
    unsigned need_count, needs_done;
    handle needs[]; /* events that must be complete before the kernel can start: the wait list, and one more */
} opencl_watch;

int enqueue_watched(const opencl_launch *, queue_record *, WAIT_PARAMETERS);
