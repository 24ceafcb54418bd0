/* The tap for CUDA's driver, which every runtime and framework ends at. `abi.h` lists the calls that it intercepts.
 *
 * Each file calls only those below it, and the core:
 *
 *   routes     the ways into a process, which all end at the hooks
 *   launches   the hooks that launch a kernel or a graph
 *   events     how a watched launch is followed
 *   streams    a queue for each stream, the default ones included
 *   contexts   devices, contexts, the events that are kept in them, and their end
 *   graphs     a name and an identity for each graph
 *   kernels    the same for each kernel, and the sizes of its parameters
 *   images     a module's identity and its PTX
 *   driver     the driver's own functions
 *   dlsym      the dynamic loader's look-up, with the shim in front of it; the names of hooks go up to `routes`
 *
 * Whatever the driver says to one of the shim's own calls, the application's call is passed on as it came. */
#pragma once
#include <stdlib.h>
#include <string.h>

#include "../core/core.h"
#include "abi.h"

#define API_CUDA "cuda"
#define DRIVER_FILE "libcuda.so.1"
#define UNPACK(...) __VA_ARGS__

/* dlsym.c */
void *next_dlsym(void *library, const char *name);

/* What it needs of routes.c. */
bool is_hooked_name(const char *name);
void *look_up_in_cuda(void *library, const char *name);

/* driver.c */
extern cuda driver;
extern void *_Atomic driver_library; /* until there is one, `driver` is empty */

/* Among the libraries that are loaded: by its name, or else the one that has this function. The first that is found
 * stays the driver, and stays loaded. */
bool driver_find(void *function);

/* kernels.c */
typedef struct {
    record base;
    _Atomic unsigned epoch; /* in which the driver was last asked about it; zero before that */
    uint64_t program, identity;
    char *name;
    bool is_of_library; /* a CUkernel, which may be launched in place of a CUfunction */
    unsigned parameter_count;
    unsigned char parameter_bytes[MAX_ARGUMENTS]; /* zero for one that is not of an integer's size */
} kernel_record;

const kernel_record *know_function(handle); /* NULL without memory */
uint64_t hash_of_counts(const kernel_record *, void **values);
void kernels_doubt(void); /* any handle may now mean another kernel */
void kernels_after_fork(void);

/* graphs.c */
typedef struct {
    record base;
    _Atomic uint64_t identity;
    size_t kernel_count, threads;
} graph_record;

const graph_record *know_graph(handle exec); /* NULL without memory */

/* contexts.c */
typedef struct context_record context_record;

/* A context, for as long as it lives. */
typedef struct {
    context_record *record;
    uint64_t life;
} context_ref;

/* Two events of one context, to go before and after a launch. */
typedef struct timer {
    context_ref context;
    handle before, after;
    struct timer *next;
} timer;

struct context_record {
    record base;
    _Atomic uint64_t life; /* never the same twice; zero once it has ended */
    pthread_rwlock_t ending;
    int device;
    timer *spare_timers;
};

static inline bool context_lives(context_ref c) { return c.record && c.record->life == c.life; }
context_ref know_context(handle);
uint64_t announce_device(int device); /* returns its id, after telling the governor once */

/* Between these, a context that lives is this thread's current one, cannot end, and no call disturbs a capture. */
typedef struct {
    pthread_rwlock_t *ending;
    int capture_mode;
} visit;
typedef enum { ENTERED, BUSY, ENDED } entry;
entry context_enter(context_ref, visit *);
void context_leave(visit *);

timer *timer_take(context_ref); /* NULL if there is none to be had */
void timer_give_back(timer *);
void contexts_forget_devices(void);
void contexts_after_fork(void);

/* streams.c */
typedef struct {
    record base;
    context_ref context;
    queue_state state;
} stream_record;

stream_record *know_stream(handle stream); /* which is not NULL. NULL for one that the driver does not know */
void streams_forget(void);
void streams_after_fork(void);

/* events.c */
typedef struct {
    watch core;
    timer *timer;
    bool is_timed;   /* whether the time between its events tells the launch's own */
    int64_t idle_ns; /* of that time, in which the stream waited for the call */
} cuda_watch;

/* Around the driver's call. The first may take the launch's watch away, and then the second is not called. */
void watch_before(launch *, stream_record *, handle stream);
void watch_after(launch *, handle stream, bool is_enqueued);

/* The hooks. */
#define DECLARE_LAUNCH_HOOK(name, base, version, hook, parameters, arguments) \
    int hook(name##_call, handle default_stream, UNPACK parameters);
#define DECLARE_HOOK(name, base, version, hook, parameters, arguments) int hook(name##_call, UNPACK parameters);
LAUNCHES(DECLARE_LAUNCH_HOOK, )
ALL_BUT_LAUNCHES(DECLARE_HOOK)
