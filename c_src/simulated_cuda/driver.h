/* A stand-in for libcuda, on the GPUs of the simulated NVML.
 *
 * It runs no code. A kernel lasts a microsecond for each block of its grid, times what its curve says for the clocks,
 * and then adds 1 to the word that its first parameter points to. It is strict: what NVIDIA's documentation forbids is
 * an error, and what it leaves undefined aborts. One lock guards all of it, and is let go only to wait. */
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "../simulated_gpu.h"
#include "functions.h"
#include "types.h"

#ifndef DRIVER_VERSION
#define DRIVER_VERSION 13000 /* or 11040, or 14000 */
#endif

#define EXPORTED(name, suffix, since, ...) __attribute__((visibility("default"))) CUresult name##suffix(__VA_ARGS__);
#define HIDDEN(name, suffix, since, ...) __attribute__((visibility("hidden"))) CUresult name##suffix(__VA_ARGS__);
FUNCTIONS_UP_TO_11_4(EXPORTED)
#if DRIVER_VERSION >= 13000
FUNCTIONS_UP_TO_13_0(EXPORTED)
#else
FUNCTIONS_UP_TO_13_0(HIDDEN)
#endif
#if DRIVER_VERSION >= 14000
FUNCTIONS_OF_THE_FUTURE(EXPORTED)
#else
FUNCTIONS_OF_THE_FUTURE(HIDDEN)
#endif

#pragma GCC visibility push(hidden)

enum { MAX_DEVICES = 16, MAX_PARAMETERS = 32, MAX_CAPTURED_STREAMS = 16 };

#define TRY(call) \
    do { \
        CUresult failure = (call); \
        if (failure) return failure; \
    } while (0)
#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

/* driver.c */

/* Begins an API function: holds the lock until it returns, and returns at once unless CUDA is initialised. */
#define ENTER() \
    __attribute__((cleanup(leave_driver))) CUresult entered = enter_driver(); \
    TRY(entered)
CUresult enter_driver(void);
void leave_driver(const CUresult *entered);
extern pthread_mutex_t driver_lock;
void sleep_unlocked(double seconds);
unsigned this_thread(void); /* never zero, and never used again */
void *zeroed(size_t bytes);
_Noreturn void misuse(const char *what);

/* handles.c */

typedef enum { CONTEXT, STREAM, EVENT, MODULE, FUNCTION, LIBRARY, KERNEL, GRAPH, NODE, EXECUTABLE, MEMORY, KINDS } kind;

/* The start of whatever a handle points to. */
typedef struct object {
    kind kind;
    bool is_live;
    CUcontext context; /* with which it ends, if any */
    struct object *next, *next_free;
} object;

void *new_object(kind kind, size_t bytes, CUcontext context); /* at the address of the latest one to be freed */
void free_object(void *handle);
CUresult check_handle(const void *handle, kind kind); /* aborts if it was destroyed */
void *next_object(kind kind, const void *previous);
#define EACH(type, name, kind) for (type name = next_object(kind, NULL); name; name = next_object(kind, name))

/* curves.c */

typedef struct {
    unsigned core_mhz, mem_mhz;
    double time, watts, memory; /* time as a multiple of that at stock; the share of it in which memory is busy */
} curve_point;
typedef struct curve curve;

void read_curves(void);
curve *curve_named(const char *kernel); /* null stands for the built-in one */
curve_point curve_at(curve *curve, const gpu *gpu);

/* devices.c */

typedef struct {
    gpu *gpu;
    CUcontext primary;
    struct queue *busy_queues;
    double advanced_to_s;
    unsigned neighbours; /* other processes with a kernel running, which get equal shares of the GPU */
    /* What its kernels draw above idling, and what they have done since load.c last told the GPU. */
    double watts, busy_s, memory_s, energy_j;
} device;

extern device devices[MAX_DEVICES];
extern int device_count, gpus_fd;
CUresult find_devices(void);
CUresult check_device(CUdevice ordinal);

/* contexts.c */

struct CUctx_st {
    object object;
    CUdevice device;
    bool is_active;
    unsigned retains;
    CUresult fault; /* of a kernel; it sticks */
    CUstream legacy;
};

CUresult current_context(CUcontext *context);

/* images.c */

/* Lives as long as the process, so a graph or a queue can outlast the module. */
typedef struct entry {
    char *name;
    curve *curve;
    size_t parameter_count, offsets[MAX_PARAMETERS], sizes[MAX_PARAMETERS];
    struct entry *next;  /* in its image */
    struct entry *older; /* in any, so that a leak checker finds them all */
} entry;

CUresult entries_of_image(const void *image, const entry **entries);
CUresult entries_of_file(const char *path, const entry **entries);

/* modules.c */

/* For a CUfunction, or a CUkernel in its place. */
CUresult entry_to_launch(CUfunction function, CUcontext context, const entry **entry);
bool is_kernel(CUfunction function);
CUfunction function_in(CUcontext context, CUkernel kernel);
void unload_modules(CUcontext context);

/* engine.c */

typedef struct {
    CUfunction function;
    CUcontext context;
    const entry *entry;
    unsigned grid[3], block[3], shared_bytes;
    CUdeviceptr counter;
} launch;

/* A place in a queue. Whoever is given one drops it. */
typedef struct {
    unsigned holders;
    double reached_s; /* zero until then */
} mark;
typedef struct queue queue;

queue *new_queue(CUcontext context);
void abandon_queue(queue *queue); /* its work goes on */
bool is_idle(queue *queue);
void wait_for_room(queue *queue);
void queue_kernel(queue *queue, const launch *launch);
mark *queue_mark(queue *queue);
void queue_wait(queue *queue, mark *mark);
void drop_mark(mark *mark);
void wait_for_mark(mark *mark);
void wait_for_context(CUcontext context);
void run_devices(void); /* up to now */

/* load.c */

void start_reporting_loads(void);
void note_new_work(void);

/* streams.c */

typedef struct capture capture;

/* How much of each captured stream's work something comes after. */
typedef struct {
    unsigned nodes[MAX_CAPTURED_STREAMS];
} frontier;

struct CUstream_st {
    object object;
    queue *queue;
    bool is_blocking;
    unsigned thread; /* whose default stream it is, if any */
    capture *capture;
    unsigned place; /* among the capture's streams */
    frontier frontier;
};

CUstream new_stream(CUcontext context, bool is_blocking);
void free_stream(CUstream stream);
CUresult resolve_stream(CUstream *stream); /* replaces the special handles */
/* Before work that is not captured: orders it with the legacy stream. */
CUresult prepare_stream(CUstream stream);
CUresult finish_stream(CUstream stream);

/* events.c */

struct CUevent_st {
    object object;
    bool has_timing;
    mark *mark;
    unsigned capture_number; /* in which it was last recorded, if any */
    frontier frontier;
};

void free_event(CUevent event);

/* capture.c. Each check invalidates the captures that the call disturbs. */

CUresult check_unsafe_call(void);
CUresult check_stream_is_not_captured(CUstream stream);
CUresult check_event_is_not_captured(CUevent event);
CUresult check_context_is_not_captured(CUcontext context);
CUresult check_legacy_stream_is_usable(CUcontext context);
CUresult capture_launch(CUstream stream, const launch *launch);
CUresult capture_record(CUstream stream, CUevent event);
CUresult capture_wait(CUstream stream, CUevent event);
void abandon_capture(CUstream stream);

/* graphs.c */

CUgraph new_graph(void);
void free_graph(CUgraph graph);
void add_kernel_node(CUgraph graph, const launch *launch);

/* memory.c */

void *host_address(CUcontext context, CUdeviceptr address, size_t bytes); /* null outside its allocations */
void free_memory(CUcontext context);

#pragma GCC visibility pop
