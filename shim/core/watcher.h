/* One thread follows each watched launch from the end of its predecessors to its own, and reports both.
 *
 * It polls, because drivers deliver callbacks late and their waits spin a core. It is a native thread, because a Python
 * binding may wait for a queue while it holds Python's lock. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

#include "bag.h"

typedef struct watch watch;
typedef enum { UNFINISHED, SUCCEEDED, FAILED } outcome;

/* What the watcher asks of a tap. It calls these on its own thread, and none but the last may block. */
typedef struct {
    bool (*is_ready)(watch *);       /* whether all that the launch waits for is done, but for its gate */
    outcome (*outcome)(watch *);     /* asked once it is ready and its gate is open */
    int64_t (*duration_ns)(watch *); /* of a finished launch by the driver's own clock, or zero */
    void (*open_gate)(watch *);      /* once, if `is_gated`; NULL in a tap with no gates */
    void (*release)(watch *);        /* whatever the tap holds, finished or not, on any thread; not the memory */
} watch_calls;

struct watch {
    /* From the queue. */
    unsigned slot;
    uint64_t queue;
    bool in_order;
    unsigned bag_size;
    const bag_entry *bag; /* the unwatched launches before it, in the watch's own memory */

    /* From the tap. */
    const watch_calls *calls;
    int64_t queued_ns;
    bool is_gated; /* until the gate is opened */

    /* The watcher's own. */
    watch *next;
    enum { WAITING, AT_GATE, RUNNING } state;
    bool is_announced;
    unsigned ticket; /* zero unless it has stood at its gate */
    int64_t start_ns, held_ns;
};

extern _Atomic unsigned watches_open;
extern _Atomic bool watcher_awaits_governor; /* for leave to open a gate */

void watcher_add(watch *); /* it may be freed at any moment after this */

/* Releasing takes a lock that NVIDIA's driver holds through a blocking transfer, and the watcher must not wait for it.
 * So watches that are over are released by the next thread that makes one, or by the watcher once it has no work. */
void watcher_release_spent(void);

/* These two return after a whole sweep, so every launch that was over before the call has been reported. */
void watcher_sweep(void);
void watcher_open_gates(void);

bool watcher_start(void);
void watcher_stop(void);
void watcher_after_fork(void);
