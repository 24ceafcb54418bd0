/* What the shim's files share. They call one way: routes → launches → programs, watcher → link → text. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "opencl.h"

enum { MAX_SLOTS = 65536, MAX_SOURCE_BYTES = 16 << 20, MAX_BAG = 32 };

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}
static inline int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
    return hash ^ hash >> 29;
}

/* text.c: a growing buffer for messages. Once memory has run out it stays `broken`, and is never sent. */
typedef struct {
    char *bytes;
    size_t length, room;
    bool broken;
} text;
void text_add(text *, const void *bytes, size_t length);
void text_print(text *, const char *format, ...) __attribute__((format(printf, 2, 3)));
void text_quote(text *, const char *string); /* as JSON, a byte to a character */
uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t length);
void say(const char *line);
void mute(void);

/* records.c: what is known of an OpenCL object, by handle. A record is reused but never freed, so finding one needs
 * no lock. Each kind of record begins with this. */
typedef struct record {
    _Atomic(handle) object;
    struct record *next;
} record;
typedef struct {
    size_t size;
    _Atomic(record *) buckets[512];
} records;
void *record_find(records *, handle);
void *record_claim(records *, handle); /* the one there is, or a zeroed one; NULL without memory */
void record_forget(void *);
void records_clear(records *);
void records_after_fork(void);

/* link.c: the connection to the governor. */
typedef struct {
    char json[1024];
    uint64_t hash;
    bool gated, strict;
} settings;
extern _Atomic uint64_t *launch_counts; /* by slot, in memory that the governor can read after this process has died */
bool link_open(const char *job, const char *start_command);
bool link_is_up(void);
void link_send(text *message, const void *blob, size_t length, bool urgent); /* frees the message */
unsigned link_ticket(void);
void link_ask(const char *op);                  /* waits for the answer, or until the link is down */
bool link_has_failed(void);                     /* under CLFREQ_STRICT=1 */
void link_set_strict(bool);
void link_wake(void);
void link_pump(int64_t timeout_ns, bool awaits_answer, void (*on_go)(unsigned ticket)); /* the watcher's wait */
void link_close(void); /* after sending what is unsent */
void link_after_fork(void);

/* programs.c */
uint64_t describe_device(const opencl *, handle device);
uint64_t program_id(const opencl *, handle program, handle device);
void adopt_source(const opencl *, handle program, const char *source, size_t length, const char *options);
void programs_recheck(bool forget);

/* watcher.c: a thread that follows sampled launches from the end of their predecessors to their own. */
typedef struct {
    unsigned slot, count;
} bag_entry;
typedef struct watch {
    struct watch *next;
    const opencl *cl;
    handle queue, event, gate;
    bool in_order, profiled;
    enum { WAITING, ASKED, RUNNING } state;
    unsigned slot, ticket, bag_size, need_count;
    int64_t queued_ns, start_ns;
    bag_entry bag[MAX_BAG]; /* the launches that went unwatched since the last watched one on this queue */
    handle needs[];         /* events that must be complete before the kernel can start */
} watch;
enum { TIMED_NS = 2000000 };                   /* a kernel that takes this long is watched at every launch */
extern _Atomic uint32_t slot_cost_ns[MAX_SLOTS]; /* a rough duration; zero until one launch has been watched */
extern _Atomic unsigned watches_open;
extern pthread_key_t inside; /* set in a thread whose OpenCL calls are the shim's own, or have been seen already */
bool watcher_start(void);
void watcher_add(watch *);
void watcher_open_gates(void);
void watcher_stop(void);
void watcher_after_fork(void);

/* launches.c */
void launches_forget(bool slots_too);
void launches_after_fork(void);

/* session.c: whether the shim is on, and with which settings. */
bool session_is_on(bool connect);
const settings *session_settings(void);
bool session_refuses(void); /* whether a launch must fail, under CLFREQ_STRICT=1 */
bool session_configure(const char *job, const char *command, const char *policy, const char *slowdown, const char *mode);
void session_pause(void);
void session_ask(const char *op);
void session_end(bool for_good);

/* imports.c */
int redirect_imports(const char *library, void *(*replacement)(const char *name));
